// into[places] = matrix[rows][:, columns], at any alignment. A thread makes one word of one row.

struct Job {
    rows: InlineArray,
    columns: InlineArray,
    places: InlineArray,
    itemsize: u32,
    pitch: u32,     // bytes from one row of `matrix` to the next
    row_bytes: u32, // of `into`
    row_words: u32, // the most that one of those rows touches
}
var<storage, read> matrix: array<u32>;
var<storage, read_write> into: array<atomic<u32>>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let row = thread / job.row_words;
    let source = listed(job.rows, row) * job.pitch;
    let row_start = job.into_start % 4u + listed(job.places, row) * job.row_bytes;
    let word = row_start / 4u + thread % job.row_words;
    let first = max(4u * word, row_start);
    let stop = min(4u * word + 4u, row_start + job.row_bytes);
    if first >= stop { return; }

    var bytes = 0u;
    if job.columns == NO_ARRAY {
        bytes = matrix_bytes(source + first - row_start);
    } else {
        for (var at = stop - row_start; at > first - row_start; at--) {
            let column = inline_data[job.columns + (at - 1u) / job.itemsize];
            bytes = (bytes << 8u) | matrix_byte(source + column * job.itemsize + (at - 1u) % job.itemsize);
        }
    }
    let shift = first % 4u * 8u;
    into_merge(word, bytes << shift, low_bytes(0xffffffffu, stop - first) << shift);
}
