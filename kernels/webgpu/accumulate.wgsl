// The second half of the prefix sum that subtotal.wgsl begins. A thread writes the boundaries and tags of
// `per_thread` streams, which is a multiple of four.
// The format keeps a chunk's total below 2^32.

struct Job {
    streams: u32,
    per_thread: u32,
    boundary_words: u32,
}
var<storage, read> codes: array<u32>;
var<storage, read> subtotals: array<u32>;
var<storage, read_write> boundaries: array<u32>;
var<storage, read_write> tags: array<u32>;

fn set_boundary(index: u32, value: u32) {
    boundaries_set(index * job.boundary_words, value);
    if job.boundary_words == 2u { boundaries_set(2u * index + 1u, 0u); }
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    if thread == 0u { set_boundary(0u, 0u); }
    var total = 0u;
    for (var before = 0u; before < thread; before++) { total += subtotals_word(before); }
    var four_tags = 0u;
    let stop = min((thread + 1u) * job.per_thread, job.streams);
    for (var index = thread * job.per_thread; index < stop; index++) {
        let code = codes_word(index);
        total += code_length(code);
        set_boundary(index + 1u, total);
        four_tags = select(four_tags, 0u, index % 4u == 0u) | ((code >> CODE_TAG_SHIFT) << (index % 4u * 8u));
        tags_set(index / 4u, four_tags);
    }
}
