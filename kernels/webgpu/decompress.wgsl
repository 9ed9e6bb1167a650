// The LZ4 blocks of bitshuffle chunks to their bit planes, a thread for each. The checks are those of
// ../bitshuffle.h and ../lz4.h. The elements that follow the blocks count as one more, of literals only.
// A fault is the chunk.

struct Job {
    starts: InlineArray,
    sizes: InlineArray,
    blocks: u32,
    frame_bytes: u32,
    block_bytes: u32,
    shuffled_bytes: u32,
}
var<storage, read> stored: array<u32>;
var<storage, read_write> planes: array<u32>; // zero beforehand. Each frame's start on a word

var<private> consumed: u32;
var<private> input_end: u32;
var<private> produced: u32;
var<private> last_word: u32; // of the output, as far as it goes
var<private> zeros_from: u32; // no later byte of the output is other than zero

fn big_endian(at: u32) -> u32 {
    let word = stored_bytes(at);
    return (word << 24u) | ((word & 0xff00u) << 8u) | ((word >> 8u) & 0xff00u) | (word >> 24u);
}

// Appends as many of `most` bytes as fit in four words of the output, and returns their number.
fn append(bytes: vec4u, most: u32) -> u32 {
    let filled = produced % 4u;
    let count = min(most, 16u - filled);
    let shift = vec4u(8u * filled);
    let moved = (bytes << shift) | ((vec4u(0u, bytes.xyz) >> vec4u(8u)) >> (24u - shift));
    let firsts = vec4u(0u, 4u, 8u, 12u);
    let kept = clamp(vec4u(filled + count), firsts, firsts + 4u) - firsts;
    let masks = ((vec4u(1u) << (4u * kept)) << (4u * kept)) - 1u;
    let words = (moved & masks) | vec4u(last_word, 0u, 0u, 0u);
    let at = produced / 4u;
    store(at, words.x);
    store(at + 1u, words.y);
    store(at + 2u, words.z);
    store(at + 3u, words.w);
    let unfinished = select(vec4u(), words, kept < vec4u(4u));
    last_word = unfinished.x | unfinished.y | unfinished.z | unfinished.w;
    produced += count;
    return count;
}

fn store(index: u32, word: u32) {
    if word == 0u { return; }
    planes_set(index, word);
    zeros_from = 4u * index + firstLeadingBit(word) / 8u + 1u;
}

// Reads the length of literals or of a match. A damaged length comes out longer than the block.
fn read_length(nibble: u32) -> u32 {
    var total = nibble;
    var continues = nibble == LZ4_LONG_LENGTH;
    while continues {
        if consumed == input_end || total > job.block_bytes { return job.block_bytes + 1u; }
        let more = stored_byte(consumed);
        consumed++;
        total += more;
        continues = more == 255u;
    }
    return total;
}

// Decompresses an LZ4 block.
// This is one flat loop, so that neighbouring threads keep in step whatever the lengths of their sequences.
fn decompress(output_end: u32) -> bool {
    let output_start = produced;
    var token = 0u;
    var in_match = true;
    var left = 0u;
    var back = 0u;
    loop {
        if left == 0u && in_match {
            if consumed == input_end { break; }
            token = stored_byte(consumed);
            consumed++;
            left = read_length(token >> 4u);
            if left > input_end - consumed || left > output_end - produced { break; }
            in_match = false;
        }
        if left == 0u {
            if input_end - consumed < 2u { return consumed == input_end && produced == output_end; }
            back = stored_bytes(consumed) & 0xffffu;
            consumed += 2u;
            left = read_length(token & 15u) + LZ4_MIN_MATCH;
            if back == 0u || back > produced - output_start || left > output_end - produced { break; }
            in_match = true;
        }
        if in_match && produced - back >= zeros_from {
            // Most planes are empty, and so most of a block is one such match.
            if produced % 4u + left >= 4u { last_word = 0u; }
            produced += left;
            left = 0u;
            continue;
        }
        var bytes: vec4u;
        if in_match { bytes = planes_sixteen(produced - back); } else { bytes = stored_sixteen(consumed); }
        let count = append(bytes, select(left, min(left, back), in_match));
        left -= count;
        if !in_match {
            consumed += count;
        } else if count == back {
            back *= 2u; // a short pattern is now there twice
        }
    }
    return false;
}

fn unpack_block(chunk: u32, block: u32) -> bool {
    let start = inline_data[job.starts + chunk];
    let chunk_end = start + inline_data[job.sizes + chunk];
    if chunk_end - start < BITSHUFFLE_HEADER_BYTES { return false; }
    let declared = big_endian(start + 8u);
    if big_endian(start) != 0u || big_endian(start + 4u) != job.frame_bytes
        || select(declared, BITSHUFFLE_DEFAULT_BLOCK_BYTES, declared == 0u) != job.block_bytes {
        return false;
    }

    last_word = 0u;
    zeros_from = 0u;
    let shuffled_blocks = ceil_div(job.shuffled_bytes, job.block_bytes);
    input_end = start + BITSHUFFLE_HEADER_BYTES;
    for (var passed = 0u; passed < min(block + 1u, shuffled_blocks); passed++) {
        if chunk_end - input_end < 4u { return false; }
        let size = big_endian(input_end);
        consumed = input_end + 4u;
        if size > chunk_end - consumed { return false; }
        input_end = consumed + size;
    }
    let frame = chunk * 4u * ceil_div(job.frame_bytes, 4u);
    produced = frame + min(block * job.block_bytes, job.shuffled_bytes);
    if block < shuffled_blocks {
        return decompress(min(produced + job.block_bytes, frame + job.shuffled_bytes));
    }
    let remainder = job.frame_bytes - job.shuffled_bytes;
    for (var at = 0u; at < remainder; at += 16u) { append(stored_sixteen(input_end + at), remainder - at); }
    return remainder <= chunk_end - input_end;
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    // Neighbours take the same block of different frames, which is the most alike.
    let chunks = job.threads / job.blocks;
    if !unpack_block(thread % chunks, thread / chunks) { report_fault(thread % chunks); }
}
