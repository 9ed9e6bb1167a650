// Casts unsigned numbers to another size, with the markers of ../narrow.h. A thread makes one word.

struct Job {
    markers: InlineArray,
    columns: u32,
    items: u32,
    old_size: u32,
    new_size: u32,
}
var<storage, read> matrix: array<u32>;
var<storage, read_write> result: array<u32>;

fn recast(item: u32) -> u32 {
    let value = low_bytes(matrix_bytes(item * job.old_size), job.old_size);
    var marker = 0u;
    if job.markers != NO_ARRAY { marker = inline_data[job.markers + item % job.columns]; }
    if job.new_size > job.old_size { return value + marker; }
    let kept = low_bytes(value ^ marker, job.new_size) & ~marker;
    if kept != (value ^ marker) { report_fault(0u); }
    return kept;
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    var word = 0u;
    for (var at = 0u; at < 4u; at += job.new_size) {
        let item = (4u * thread + at) / job.new_size;
        let is_upper_half = 4u * thread % job.new_size != 0u;
        if item < job.items && !is_upper_half { word |= recast(item) << (8u * at); }
    }
    result_set(thread, word);
}
