// A thread finds the width of one stream of sums, and its length in words.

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
    for (var some = vec4u(0u, 1u, 2u, 3u); some.x < frames; some += vec4u(4u)) {
        let at = (block * BLOCK_FRAMES + min(some, vec4u(frames - 1u))) * job.fields + thread % job.fields;
        bits |= sums_word(at.x) | sums_word(at.y) | sums_word(at.z) | sums_word(at.w);
    }
    let width = select(firstLeadingBit(bits) + 1u, 0u, bits == 0u);
    codes_set(thread, stream_code(ceil_div(frames * width, 32u), width));
}
