// Where the runs of each block lie, in bytes. Nothing in them is trusted but the sizes of the arrays.

var<storage, read> data: array<u32>;
var<storage, read> boundaries: array<u32>;
var<storage, read> tags: array<u32>;

struct Block {
    data: u32,
    boundaries: u32,
    tags: u32,
    table: u32,
    size: u32, // of the data
    frames: u32,
}

fn block_at(index: u32) -> Block {
    let at = job.blocks + 6u * index;
    return Block(given[at], given[at + 1u], given[at + 2u], given[at + 3u], given[at + 4u], given[at + 5u]);
}
