// Where the streams of each block lie, in bytes. Nothing in them is trusted but the sizes of the arrays.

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
    let at = job.blocks + BLOCK_RECORD_WORDS * index;
    return Block(
        inline_data[at], inline_data[at + 1u], inline_data[at + 2u],
        inline_data[at + 3u], inline_data[at + 4u], inline_data[at + 5u],
    );
}
