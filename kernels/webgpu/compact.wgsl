// The compact codec's tokens, as in ../compact.h. A frequency table is TOKENS words: frequency | start << 16.

fn fold(value: u32, centre: u32) -> u32 {
    let away = (value - centre) & 0xffffu;
    return ((away << 1u) ^ (0u - (away >> 15u))) & 0xffffu;
}

fn unfold(folded: u32, centre: u32) -> u32 {
    return (((folded >> 1u) ^ (0u - (folded & 1u))) + centre) & 0xffffu;
}

fn token_of(value: u32) -> u32 {
    if value < PLAIN_TOKENS { return value; }
    let octave = firstLeadingBit(value);
    return 4u * octave + ((value >> (octave - 2u)) & 3u);
}

// The number of raw bits that follow a token from PLAIN_TOKENS up.
fn raw_bits_of(token: u32) -> u32 { return token / 4u - 2u; }
