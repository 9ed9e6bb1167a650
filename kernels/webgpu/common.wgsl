// What every shader is linked with (see qem_dask/backends/webgpu/shaders.py).
//
// A shader defines `Job`, its operands, and `run`. It never indexes an operand, which may lie anywhere
// in a buffer and take several bindings, but calls the functions of operand.wgsl.
//
// All of it is core WGSL. Threads write whole words, each their own, unless the operand is atomic.
// No thread may loop more than 65,535 times in all: Mesa's software driver would silently stop it.

const GROUP = 128u;
const BLOCK_FRAMES = 512u;

// Where a small array from the host starts in `given`, or ABSENT.
alias Given = u32;
const ABSENT = 0xffffffffu;

@group(0) @binding(0) var<uniform> job: Job;
// The count of finished dispatches, then a word for each step that can find a fault.
@group(0) @binding(1) var<storage, read_write> status: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> given: array<u32>;

@compute @workgroup_size(GROUP)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(local_invocation_index) member: u32,
) {
    let group = job.first_group + place.y * job.groups_across + place.x;
    if group >= job.stop_group { return; }
    run(group * GROUP + member);
    if group + 1u == job.stop_group && member == 0u { atomicAdd(&status[0], 1u); }
}

// The lowest item wins, and 0 stands for none.
fn report_fault(item: u32) { atomicMax(&status[job.fault_word], ~item); }

// An absent list names every item.
fn listed(list: Given, index: u32) -> u32 {
    if list == ABSENT { return index; }
    return given[list + index];
}

fn parts_of(whole: u32, part: u32) -> u32 { return (whole + part - 1u) / part; }

fn frames_in_block(frames: u32, block: u32) -> u32 { return min(BLOCK_FRAMES, frames - block * BLOCK_FRAMES); }

// For 1 to 4 bytes.
fn low_bytes(word: u32, count: u32) -> u32 { return word & (0xffffffffu >> (32u - 8u * count)); }

// The four bytes that start 0 to 3 bytes into two words.
fn bytes_across(low: u32, high: u32, skipped: u32) -> u32 {
    return (low >> (8u * skipped)) | ((high << 8u) << (24u - 8u * skipped));
}

// The code of a run: its length, and its tag in the top byte.
fn run_code(size: u32, tag: u32) -> u32 { return size | (tag << 24u); }
fn code_size(code: u32) -> u32 { return code & 0xffffffu; }
