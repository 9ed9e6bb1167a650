// The compact streams, as in ../compact.h. `tables` has the frequency tables of each block.
// Uses compact.wgsl, blocks.wgsl, decode.wgsl

const FINAL_STATE = 0u;
const COMMON_TOKENS = 4u;

fn open_stream(reader: ptr<function, Reader>) {
    (*reader).table += (*reader).model * TOKENS;
    let last = tables_word((*reader).table + TOKENS - 1u);
    if (last & 0xffffu) + (last >> 16u) != TABLE_SLOTS { (*reader).is_valid = false; }
    if (*reader).model >= FIRST_CENTRED_TABLE { (*reader).offset = next_bytes(reader, 2u); }
    let left = (*reader).end - (*reader).at;
    if left != 0u { (*reader).state = next_bytes(reader, select(4u - left % 2u, left, left <= 4u)); }
}

fn refilled(reader: ptr<function, Reader>, state: u32) -> u32 {
    if state > 0xffffu || (*reader).at >= (*reader).end { return state; }
    return (state << 16u) | next_bytes(reader, 2u);
}

// The last token that starts at or before the slot. Most are among the first few.
fn token_at(table: u32, slot: u32) -> u32 {
    let is_common = slot < (tables_word(table + COMMON_TOKENS) >> 16u);
    var token = 0u;
    for (var step = select(TOKENS, COMMON_TOKENS, is_common) / 2u; step > 0u; step /= 2u) {
        if (tables_word(table + token + step) >> 16u) <= slot { token += step; }
    }
    return token;
}

fn next_value(reader: ptr<function, Reader>, frame: u32) -> u32 {
    let slot = (*reader).state % TABLE_SLOTS;
    let token = token_at((*reader).table, slot);
    let range = tables_word((*reader).table + token);
    var state = refilled(reader, (range & 0xffffu) * ((*reader).state >> TABLE_BITS) + slot - (range >> 16u));
    var value = token;
    if token >= PLAIN_TOKENS {
        let bits = raw_bits_of(token);
        value = ((4u + token % 4u) << bits) | (state & ((1u << bits) - 1u));
        state = refilled(reader, state >> bits);
    }
    (*reader).state = state;
    return select(value, unfold(value, (*reader).offset), (*reader).model >= FIRST_CENTRED_TABLE);
}
