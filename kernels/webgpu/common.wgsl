// What every shader is linked with (see qem_dask/backends/webgpu/shaders.py).
//
// A shader defines `Job`, its operands, and `run`. It never indexes an operand, which may lie anywhere
// in a buffer and take several bindings, but calls the functions of operand.wgsl.
// Every number of ../constants.h is declared as a u32 constant.
//
// All of it is core WGSL. Threads write whole words, each their own, unless the operand is atomic.
// No thread may loop more than 65,535 times in all: Mesa's software driver would silently stop it.

// Where a small array from the host starts in `inline_data`, or NO_ARRAY.
alias InlineArray = u32;

@group(0) @binding(0) var<uniform> job: Job;
// The count of finished dispatches, then a word for each step that can find a fault.
@group(0) @binding(1) var<storage, read_write> status: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> inline_data: array<u32>;

@compute @workgroup_size(WORKGROUP_THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(local_invocation_index) local_thread: u32,
) {
    let group = job.first_group + place.y * job.groups_across + place.x;
    if group >= job.stop_group { return; }
    run(group * WORKGROUP_THREADS + local_thread);
    if group + 1u == job.stop_group && local_thread == 0u { atomicAdd(&status[0], 1u); }
}

// Reports a damaged item by storing its complement. The lowest item wins, and 0 stands for none.
fn report_fault(item: u32) { atomicMax(&status[job.fault_word], ~item); }

// Returns an item of a list of indices. NO_ARRAY stands for 0, 1, 2 and so on.
fn listed(list: InlineArray, index: u32) -> u32 {
    if list == NO_ARRAY { return index; }
    return inline_data[list + index];
}

fn ceil_div(whole: u32, part: u32) -> u32 { return (whole + part - 1u) / part; }

fn frames_in_block(frames: u32, block: u32) -> u32 {
    return min(BLOCK_FRAMES, frames - block * BLOCK_FRAMES);
}

// Keeps the lowest 1 to 4 bytes of a word.
fn low_bytes(word: u32, count: u32) -> u32 { return word & (0xffffffffu >> (32u - 8u * count)); }

// The four bytes that start 0 to 3 bytes into two words.
fn bytes_across(low: u32, high: u32, skipped: u32) -> u32 {
    return (low >> (8u * skipped)) | ((high << 8u) << (24u - 8u * skipped));
}

// The code of a stream: its length, and its tag in the top byte.
fn stream_code(size: u32, tag: u32) -> u32 { return size | (tag << CODE_TAG_SHIFT); }
fn code_length(code: u32) -> u32 { return code & CODE_LENGTH_MASK; }
