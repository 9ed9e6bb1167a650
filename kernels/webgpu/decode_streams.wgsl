// The standard streams. Every model is read a value at a time, and a wrong length shows at the end.
// Uses streams.wgsl, blocks.wgsl, decode.wgsl

const FINAL_STATE = RANS_LOWEST_STATE;

// A sparse stream's state is its next entry. One that is out of order is never reached.
fn next_entry(reader: ptr<function, Reader>) {
    (*reader).state = FINAL_STATE;
    if (*reader).at < (*reader).end { (*reader).state = next_u16(reader); }
}

fn open_stream(reader: ptr<function, Reader>) {
    let model = (*reader).model;
    (*reader).state = FINAL_STATE;
    if model < RANS_ROWS {
        let low = next_u16(reader);
        let state = low | (next_u16(reader) << 16u);
        (*reader).state = state;
        (*reader).table = SLOT_STEPS + model * RANS_SLOTS;
        if state < RANS_LOWEST_STATE || state >= 0x80000000u { (*reader).is_sound = false; }
    } else if model == MODEL_SPARSE {
        next_entry(reader);
    } else if model == MODEL_CONSTANT {
        (*reader).offset = next_u16(reader);
    } else if model != MODEL_ZERO && model != MODEL_RAW {
        (*reader).is_sound = false;
    }
}

fn next_value(reader: ptr<function, Reader>, frame: u32) -> u32 {
    var state = (*reader).state;
    if (*reader).model < RANS_ROWS {
        let step = tables_word((*reader).table + state % RANS_SLOTS);
        state = (step & 0x7ffu) * (state >> RANS_SCALE_BITS) + ((step >> 11u) & 0x7ffu);
        if state < RANS_LOWEST_STATE {
            state = (state << 8u) | next_byte(reader);
            if state < RANS_LOWEST_STATE { state = (state << 8u) | next_byte(reader); }
        }
        (*reader).state = state;
        if (step >> 22u) != RANS_ESCAPE { return step >> 22u; }
    } else if (*reader).model != MODEL_RAW {
        if state / SPARSE_LARGEST != frame { return (*reader).offset; }
        next_entry(reader);
        return state % SPARSE_LARGEST + 1u;
    }
    return next_u16(reader);
}
