// The first half of a prefix sum: a thread totals the lengths of one stretch of runs.

struct Job {
    runs: u32,
    stretch: u32,
}
var<storage, read> codes: array<u32>;
var<storage, read_write> subtotals: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    var total = 0u;
    for (var index = thread * job.stretch; index < min((thread + 1u) * job.stretch, job.runs); index++) {
        total += code_size(codes_word(index));
    }
    subtotals_set(thread, total);
}
