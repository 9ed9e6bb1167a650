// The standard streams. Every model is read a value at a time, and a wrong length shows at the end.
// Uses streams.wgsl, blocks.wgsl, decode.wgsl

const FINAL_STATE = RANS_LOWEST_STATE;

fn open_stream(reader: ptr<function, Reader>) {
    let model = (*reader).model;
    var state = FINAL_STATE;
    if model < RANS_ROWS {
        state = next_bytes(reader, 4u);
        (*reader).table = SLOT_STEPS + model * RANS_SLOTS;
        (*reader).step = tables_word((*reader).table + state % RANS_SLOTS);
        if state < RANS_LOWEST_STATE || state >= 0x80000000u { (*reader).is_valid = false; }
    } else if model == MODEL_CONSTANT {
        (*reader).offset = next_bytes(reader, 2u);
    } else if model < MODEL_SPARSE {
        (*reader).is_valid = false;
    }
    (*reader).state = state;
}

// Decodes one value.
// A GPU spends most of a step waiting for memory, so each one starts the loads of the next.
fn next_value(reader: ptr<function, Reader>, frame: u32) -> u32 {
    let bytes = four_bytes(*reader);
    var value = (*reader).offset;
    var used = 0u;
    if (*reader).model < RANS_ROWS {
        let step = (*reader).step;
        var state = (step & ENTRY_MASK) * ((*reader).state >> RANS_SCALE_BITS)
            + ((step >> ENTRY_MIDDLE_SHIFT) & ENTRY_MASK);
        used = u32(state < RANS_LOWEST_STATE) + u32(state < RANS_LOWEST_STATE / 256u);
        let in_order = ((bytes & 0xffu) << 8u) | ((bytes >> 8u) & 0xffu);
        state = (state << (8u * used)) | (in_order >> (16u - 8u * used));
        (*reader).state = state;
        (*reader).step = tables_word((*reader).table + state % RANS_SLOTS);
        let is_escape = (step >> ENTRY_TOP_SHIFT) == RANS_ESCAPE;
        value = select(step >> ENTRY_TOP_SHIFT, (bytes >> (8u * used)) & 0xffffu, is_escape);
        used += 2u * u32(is_escape);
    } else if (*reader).model == MODEL_RAW {
        value = bytes & 0xffffu;
        used = 2u;
    } else if (*reader).model == MODEL_SPARSE && (*reader).at < (*reader).end {
        // An entry that is out of order is never reached.
        if (bytes & 0xffffu) / SPARSE_LARGEST == frame {
            value = bytes % SPARSE_LARGEST + 1u;
            used = 2u;
        }
    }
    advance(reader, used);
    return value;
}
