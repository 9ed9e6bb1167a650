// A thread makes one word of the packed sums, as packed_word in ../sums.h does.
// Uses search.wgsl

struct Job {
    streams: u32,
    frames: u32,
    fields: u32,
}
var<storage, read> sums: array<u32>;
var<storage, read> widths: array<u32>;
var<storage, read_write> words: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let index = stream_at(thread, 2u);
    let block = index / job.fields;
    let first = block * BLOCK_FRAMES * job.fields + index % job.fields;
    let width = widths_byte(index);
    let first_bit = 32u * (thread - boundaries_word(2u * index));
    let stop = min(frames_in_block(job.frames, block), ceil_div(first_bit + 32u, width));
    var frame = first_bit / width;
    var word = sums_word(first + frame * job.fields) >> (first_bit - frame * width);
    for (frame++; frame < stop; frame++) {
        word |= sums_word(first + frame * job.fields) << (frame * width - first_bit);
    }
    words_set(thread, word);
}
