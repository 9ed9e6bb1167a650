// The first half of a prefix sum: a thread totals the lengths of `per_thread` streams.

struct Job {
    streams: u32,
    per_thread: u32,
}
var<storage, read> codes: array<u32>;
var<storage, read_write> subtotals: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    var total = 0u;
    let stop = min((thread + 1u) * job.per_thread, job.streams);
    for (var index = thread * job.per_thread; index < stop; index++) {
        total += code_length(codes_word(index));
    }
    subtotals_set(thread, total);
}
