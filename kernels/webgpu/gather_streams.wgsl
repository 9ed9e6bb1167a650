// Streams from the ends of their slots to the payload. A thread makes one word.
// Uses search.wgsl

struct Job {
    streams: u32,
    slot_bytes: u32,
    size: u32,
}
var<storage, read> slots: array<u32>;
var<storage, read_write> payload: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    var word = 0u;
    var at = 4u * thread;
    while at < min(4u * thread + 4u, job.size) {
        let stream = stream_at(at, 1u);
        let left = boundaries_word(stream + 1u) - at;
        let count = clamp(left, 1u, 4u - at % 4u);
        word |= low_bytes(slots_bytes((stream + 1u) * job.slot_bytes - left), count) << (at % 4u * 8u);
        at += count;
    }
    payload_set(thread, word);
}
