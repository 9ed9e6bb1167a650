// A thread sums the usable pixels of one small tile of one frame. Sums lie as frames x fields.

struct Job {
    valid: Given, // a byte for each pixel
    rows: u32,
    columns: u32,
    fields: u32,
}
var<storage, read> values: array<u32>;
var<storage, read_write> sums: array<u32>;

const SMALL_TILE = 8u;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let across = parts_of(job.columns, SMALL_TILE);
    let tiles = parts_of(job.rows, SMALL_TILE) * across;
    let frame = thread / tiles;
    let tile = thread % tiles;
    let top = tile / across * SMALL_TILE;
    let left = tile % across * SMALL_TILE;
    let width = min(SMALL_TILE, job.columns - left);
    var total = 0u;
    for (var row = top; row < min(top + SMALL_TILE, job.rows); row++) {
        let first = row * job.columns + left;
        for (var pixel = first; pixel < first + width; pixel++) {
            let is_valid = (given[job.valid + pixel / 4u] >> (pixel % 4u * 8u)) & 1u;
            total += is_valid * values_u16(frame * job.rows * job.columns + pixel);
        }
    }
    sums_set(frame * job.fields + tile, total);
}
