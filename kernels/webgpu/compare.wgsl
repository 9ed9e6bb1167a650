// Reports a fault if any byte differs. A thread compares a few words, each beside its neighbours'.

struct Job {
    size: u32,
}
var<storage, read> left: array<u32>;
var<storage, read> right: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    var difference = 0u;
    for (var at = 4u * thread; at < job.size; at += 4u * job.threads) {
        difference |= low_bytes(left_bytes(at) ^ right_bytes(at), min(job.size - at, 4u));
    }
    if difference != 0u { report_fault(0u); }
}
