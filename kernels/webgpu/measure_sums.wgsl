// A thread finds the width of one run of sums, and its length in words.

struct Job {
    frames: u32,
    fields: u32,
}
var<storage, read> sums: array<u32>;
var<storage, read_write> codes: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let block = thread / job.fields;
    let frames = frames_in_block(job.frames, block);
    var bits = 0u;
    for (var frame = 0u; frame < frames; frame++) {
        bits |= sums_word((block * BLOCK_FRAMES + frame) * job.fields + thread % job.fields);
    }
    let width = select(firstLeadingBit(bits) + 1u, 0u, bits == 0u);
    codes_set(thread, run_code(parts_of(frames * width, 32u), width));
}
