// A thread adds the stored sums of the listed fields to one frame's total, with the checks of ../sums.h.
// A fault is block * count + the field's place in the list.
// Uses blocks.wgsl

struct Job {
    blocks: InlineArray,
    first_rows: InlineArray,
    fields: InlineArray,
    count: u32,
    continues: u32, // 0 if the totals hold nothing yet
}
var<storage, read_write> totals: array<u32>;

// The first byte and the width of some streams. Each thread finds one, and then all read them all.
var<workgroup> starts: array<u32, WORKGROUP_THREADS>;
var<workgroup> widths: array<u32, WORKGROUP_THREADS>;

// Returns a stream's first byte and width. The width is 0 if it is damaged, or past the end of the list.
fn find_stream(index: u32, place: u32) -> vec2u {
    if place >= job.count { return vec2u(); }
    let block = block_at(index);
    let field = inline_data[job.fields + place];
    let bounds = boundaries_sixteen(block.boundaries + 8u * field);
    let width = tags_byte(block.tags + field);
    if (bounds.y | bounds.w) != 0u || width > 32u || bounds.x > bounds.z || bounds.z > block.size / 4u
        || bounds.z - bounds.x != ceil_div(block.frames * width, 32u) {
        report_fault(index * job.count + place);
        return vec2u();
    }
    return vec2u(block.data + 4u * bounds.x, width);
}

fn four_sums(at: u32, frame: u32) -> vec4u {
    let width = vec4u(widths[at], widths[at + 1u], widths[at + 2u], widths[at + 3u]);
    let word = vec4u(starts[at], starts[at + 1u], starts[at + 2u], starts[at + 3u])
        + frame * width / 32u * 4u;
    let shift = frame * width % 32u;
    let bits = (data_fours(word) >> shift) | ((data_fours(word + 4u) << vec4u(1u)) << (31u - shift));
    return bits & (((vec4u(1u) << (width / 2u)) << (width - width / 2u)) - 1u);
}

fn run(thread: u32) {
    let index = thread / BLOCK_FRAMES;
    let frame = thread % BLOCK_FRAMES;
    let local_thread = thread % WORKGROUP_THREADS;
    var lower = vec4u(); // the totals of the sums' halves, which job.count keeps below 2^32
    var upper = vec4u();
    for (var first = 0u; first < job.count; first += WORKGROUP_THREADS) {
        let found = find_stream(index, first + local_thread);
        starts[local_thread] = found.x;
        widths[local_thread] = found.y;
        workgroupBarrier();
        for (var at = 0u; at < min(job.count - first, WORKGROUP_THREADS); at += 4u) {
            let sums = four_sums(at, frame);
            lower += sums & vec4u(0xffffu);
            upper += sums >> vec4u(16u);
        }
        workgroupBarrier();
    }
    if frame >= block_at(index).frames { return; }
    let word = 2u * (inline_data[job.first_rows + index] + frame);
    let before = job.continues * totals_word(word);
    let lowest = dot(lower, vec4u(1u)) + (before & 0xffffu);
    let middle = dot(upper, vec4u(1u)) + (before >> 16u) + (lowest >> 16u);
    totals_set(word, (lowest & 0xffffu) | (middle << 16u));
    totals_set(word + 1u, job.continues * totals_word(word + 1u) + (middle >> 16u));
}
