// The standard streams, a thread for each, with the choices of ../streams.h.
// Uses streams.wgsl, slots.wgsl

struct Job {
    frames: u32,
    lanes: u32,
    slot_bytes: u32,
}
var<storage, read> tables: array<u32>;
var<storage, read> values: array<u32>;
var<storage, read_write> maxima: array<u32>;

// The row's lowest mean is in units of 2^-32. Its product with `frames` is rounded up 16 bits at a time.
fn lowest_sum(row: u32, frames: u32) -> u32 {
    let fraction = tables_word(2u * row);
    let carried = ceil_div((fraction & 0xffffu) * frames, 0x10000u);
    return tables_word(2u * row + 1u) * frames + ceil_div((fraction >> 16u) * frames + carried, 0x10000u);
}

// The values of four frames, whose loads do not wait for each other.
fn four_values(first: u32, frames: vec4u) -> vec4u {
    let at = first + frames * job.lanes;
    return vec4u(values_u16(at.x), values_u16(at.y), values_u16(at.z), values_u16(at.w));
}

fn rans_put(before: u32, value: u32, range: u32) -> u32 {
    var state = before;
    if value >= RANS_ESCAPE { put_u16(value); }
    let frequency = range & ENTRY_MASK;
    if (state >> RANS_LIMIT_SHIFT) >= frequency {
        put_byte(state);
        state >>= 8u;
        if (state >> RANS_LIMIT_SHIFT) >= frequency {
            put_byte(state);
            state >>= 8u;
        }
    }
    let start = (range >> ENTRY_MIDDLE_SHIFT) & ENTRY_MASK;
    return state + state / frequency * (RANS_SLOTS - frequency) + start;
}

// Encodes a stream with rANS. Gives up once the raw model is as short, under twenty bytes past that length.
fn try_rans(row: u32, first: u32, frames: u32) {
    var state = RANS_LOWEST_STATE;
    for (var done = 0u; done < frames && stream_bytes() < 2u * frames; done += 4u) {
        let four = four_values(first, frames - min(done + vec4u(1u, 2u, 3u, 4u), vec4u(frames)));
        let at = SYMBOLS + 2u * (row * RANS_SYMBOLS + min(four, vec4u(RANS_ESCAPE)));
        let ranges = vec4u(tables_word(at.x), tables_word(at.y), tables_word(at.z), tables_word(at.w));
        state = rans_put(state, four.x, ranges.x);
        if done + 1u < frames { state = rans_put(state, four.y, ranges.y); }
        if done + 2u < frames { state = rans_put(state, four.z, ranges.z); }
        if done + 3u < frames { state = rans_put(state, four.w, ranges.w); }
    }
    put_u16(state >> 16u);
    put_u16(state);
}

fn run(stream: u32) {
    if stream >= job.threads { return; }
    let block = stream / job.lanes;
    let frames = frames_in_block(job.frames, block);
    let first = block * BLOCK_FRAMES * job.lanes + stream % job.lanes;
    var clipped_sum = 0u;
    var nonzero = 0u;
    var lowest = 0xffffu;
    var highest = 0u;
    for (var some = vec4u(0u, 1u, 2u, 3u); some.x < frames; some += vec4u(4u)) {
        let four = four_values(first, min(some, vec4u(frames - 1u)));
        let counted = vec4u(some < vec4u(frames));
        clipped_sum += dot(counted, min(four, vec4u(RANS_ESCAPE)));
        nonzero += dot(counted, min(four, vec4u(1u)));
        lowest = min(lowest, min(min(four.x, four.y), min(four.z, four.w)));
        highest = max(highest, max(max(four.x, four.y), max(four.z, four.w)));
    }
    maxima_set(stream, highest);
    start_stream(stream);
    if lowest == highest {
        if highest != 0u { put_u16(highest); }
        finish_stream(stream, select(MODEL_CONSTANT, MODEL_ZERO, highest == 0u));
        return;
    }

    var model = 0u;
    for (var step = RANS_ROWS / 2u; step > 0u; step /= 2u) {
        if clipped_sum >= lowest_sum(model + step, frames) { model += step; }
    }
    try_rans(model, first, frames);
    let is_sparse = highest <= SPARSE_LARGEST && 2u * nonzero < min(stream_bytes(), 2u * frames);
    if is_sparse || stream_bytes() >= 2u * frames {
        model = select(MODEL_RAW, MODEL_SPARSE, is_sparse);
        start_stream(stream);
        for (var left = frames; left > 0u; left--) {
            let value = values_u16(first + (left - 1u) * job.lanes);
            if !is_sparse {
                put_u16(value);
            } else if value != 0u {
                put_u16((left - 1u) * SPARSE_LARGEST + value - 1u);
            }
        }
    }
    finish_stream(stream, model);
}
