// What the compact codec fixes, as in ../compact.h. A law is TOKENS ranges: frequency | start << 16.

fn fold(value: u32, centre: u32) -> u32 {
    let away = (value - centre) & 0xffffu;
    return ((away << 1u) ^ (0u - (away >> 15u))) & 0xffffu;
}

fn unfold(folded: u32, centre: u32) -> u32 { return (((folded >> 1u) ^ (0u - (folded & 1u))) + centre) & 0xffffu; }

fn token_of(value: u32) -> u32 {
    if value < PLAIN_TOKENS { return value; }
    let octave = firstLeadingBit(value);
    return 4u * octave + ((value >> (octave - 2u)) & 3u);
}

// For a token that is not plain.
fn raw_bits_of(token: u32) -> u32 { return token / 4u - 2u; }
