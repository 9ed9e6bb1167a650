// A thread zeroes a few words, each beside its neighbours'.

struct Job {
    words: u32,
}
var<storage, read_write> cleared: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    for (var word = thread; word < job.words; word += job.threads) { cleared_set(word, 0u); }
}
