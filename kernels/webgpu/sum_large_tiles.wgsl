// A thread sums the small tiles, `down` x `across` in all, that make one large tile of one frame.

struct Job {
    down: u32,
    across: u32,
    fields: u32,
}
var<storage, read_write> sums: array<u32>;

const SMALL_IN_LARGE = LARGE_TILE / SMALL_TILE;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let small_tiles = job.down * job.across;
    let first = thread / (job.fields - small_tiles) * job.fields;
    let tile = thread % (job.fields - small_tiles);
    let top = tile / ceil_div(job.across, SMALL_IN_LARGE) * SMALL_IN_LARGE;
    let left = tile % ceil_div(job.across, SMALL_IN_LARGE) * SMALL_IN_LARGE;
    var total = 0u;
    for (var row = top; row < min(top + SMALL_IN_LARGE, job.down); row++) {
        for (var column = left; column < min(left + SMALL_IN_LARGE, job.across); column++) {
            total += sums_word(first + row * job.across + column);
        }
    }
    sums_set(first + small_tiles + tile, total);
}
