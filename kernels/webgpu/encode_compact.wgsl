// The compact streams, a thread for each, as in ../compact.h.
// Uses compact.wgsl, slots.wgsl

struct Job {
    tables: InlineArray,
    frames: u32,
    slot_bytes: u32,
}
var<storage, read> values: array<u32>;
var<storage, read> choices: array<u32>; // every lane's choice of table, then every centre

fn run(lane: u32) {
    let lanes = job.threads;
    if lane >= lanes { return; }
    let choice = choices_word(lane);
    let centre = choices_word(lanes + lane);
    var state = 0u;
    start_stream(lane);
    for (var left = job.frames; left > 0u; left--) {
        var value = values_u16((left - 1u) * lanes + lane);
        if choice >= FIRST_CENTRED_TABLE { value = fold(value, centre); }
        let token = token_of(value);
        if token >= PLAIN_TOKENS {
            let bits = raw_bits_of(token);
            if (state >> (32u - bits)) != 0u {
                put_u16(state);
                state >>= 16u;
            }
            state = (state << bits) | (value & ((1u << bits) - 1u));
        }
        let range = inline_data[job.tables + choice * TOKENS + token];
        let frequency = range & 0xffffu;
        if (state >> (32u - TABLE_BITS)) >= frequency {
            put_u16(state);
            state >>= 16u;
        }
        state += state / frequency * (TABLE_SLOTS - frequency) + (range >> 16u);
    }
    for (var bytes = 4u; bytes > 0u; bytes--) {
        let upper = state >> (8u * bytes - 8u);
        if upper != 0u { put_byte(upper); }
    }
    if choice >= FIRST_CENTRED_TABLE { put_u16(centre); }
    finish_stream(lane, choice);
}
