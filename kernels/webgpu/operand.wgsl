// Repeated for each operand, with its name for NAME. It starts job.NAME_start bytes into its bindings,
// and NAME_load gives a word of those. One that is written also gets NAME_set or, if it is atomic,
// NAME_add and NAME_merge. They count in words, like NAME_word.

// Loads a word of an operand that starts on a word.
fn NAME_word(index: u32) -> u32 { return NAME_load(job.NAME_start / 4u + index); }

// Loads a uint16 of an operand that starts on an even byte.
fn NAME_u16(index: u32) -> u32 {
    let at = job.NAME_start / 2u + index;
    return (NAME_load(at / 2u) >> (at % 2u * 16u)) & 0xffffu;
}

fn NAME_byte(offset: u32) -> u32 {
    let at = job.NAME_start + offset;
    return (NAME_load(at / 4u) >> (at % 4u * 8u)) & 0xffu;
}

// Four bytes from any offset. Those past the operand's end may be anything.
fn NAME_bytes(offset: u32) -> u32 {
    let at = job.NAME_start + offset;
    let word = NAME_load(at / 4u);
    if at % 4u == 0u { return word; }
    return bytes_across(word, NAME_load(at / 4u + 1u), at % 4u);
}

// Sixteen bytes from any offset, with loads that do not wait for each other.
fn NAME_sixteen(offset: u32) -> vec4u {
    let at = (job.NAME_start + offset) / 4u;
    let shift = vec4u((job.NAME_start + offset) % 4u * 8u);
    let low = vec4u(NAME_load(at), NAME_load(at + 1u), NAME_load(at + 2u), NAME_load(at + 3u));
    let high = vec4u(low.yzw, NAME_load(at + 4u));
    return (low >> shift) | ((high << vec4u(8u)) << (24u - shift));
}

// Four bytes from each of four offsets, likewise.
fn NAME_fours(offsets: vec4u) -> vec4u {
    let at = (job.NAME_start + offsets) / 4u;
    let shift = (job.NAME_start + offsets) % 4u * 8u;
    let low = vec4u(NAME_load(at.x), NAME_load(at.y), NAME_load(at.z), NAME_load(at.w));
    if all(shift == vec4u()) { return low; }
    let high = vec4u(NAME_load(at.x + 1u), NAME_load(at.y + 1u), NAME_load(at.z + 1u), NAME_load(at.w + 1u));
    return (low >> shift) | ((high << vec4u(8u)) << (24u - shift));
}
