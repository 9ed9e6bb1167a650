// A thread sums the usable pixels of one small tile of one frame. Sums lie as frames x fields.

struct Job {
    valid: InlineArray, // a bit for each pixel, and so a byte for each row of a tile
    rows: u32,
    columns: u32,
    fields: u32,
}
var<storage, read> values: array<u32>;
var<storage, read_write> sums: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let across = ceil_div(job.columns, SMALL_TILE);
    let tiles = ceil_div(job.rows, SMALL_TILE) * across;
    let frame = thread / tiles;
    let tile = thread % tiles;
    let top = tile / across * SMALL_TILE;
    let left = tile % across * SMALL_TILE;
    var totals = vec4u();
    for (var row = top; row < min(top + SMALL_TILE, job.rows); row++) {
        let byte = row * across + tile % across;
        let even = vec4u(inline_data[job.valid + byte / 4u] >> (byte % 4u * 8u)) >> vec4u(0u, 2u, 4u, 6u);
        let pairs = values_sixteen(2u * ((frame * job.rows + row) * job.columns + left));
        totals += (even & vec4u(1u)) * (pairs & vec4u(0xffffu));
        totals += ((even >> vec4u(1u)) & vec4u(1u)) * (pairs >> vec4u(16u));
    }
    sums_set(frame * job.fields + tile, dot(totals, vec4u(1u)));
}
