// A thread adds the stored sums of the listed fields to one frame's total, with the checks of ../sums.h.
// A fault is block * count + the field's place in the list.
// Uses blocks.wgsl

struct Job {
    blocks: Given,
    first_rows: Given,
    fields: Given,
    count: u32,
    goes_on: u32, // 0 if the totals hold nothing yet
}
var<storage, read_write> totals: array<u32>;

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let index = thread / BLOCK_FRAMES;
    let frame = thread % BLOCK_FRAMES;
    let block = block_at(index);
    if frame >= block.frames { return; }
    let row = given[job.first_rows + index] + frame;
    var low = job.goes_on * totals_word(2u * row);
    var high = job.goes_on * totals_word(2u * row + 1u);
    for (var place = 0u; place < job.count; place++) {
        let field = given[job.fields + place];
        let at = block.boundaries + 8u * field;
        let start = boundaries_bytes(at);
        let stop = boundaries_bytes(at + 8u);
        let width = tags_byte(block.tags + field);
        if (boundaries_bytes(at + 4u) | boundaries_bytes(at + 12u)) != 0u || width > 32u || start > stop
            || stop > block.size / 4u || stop - start != parts_of(block.frames * width, 32u) {
            report_fault(index * job.count + place);
        } else if width != 0u {
            let word = block.data + 4u * (start + frame * width / 32u);
            let shift = frame * width % 32u;
            var sum = data_bytes(word) >> shift;
            if shift + width > 32u { sum |= data_bytes(word + 4u) << (32u - shift); }
            sum &= 0xffffffffu >> (32u - width);
            low += sum;
            high += u32(low < sum);
        }
    }
    totals_set(2u * row, low);
    totals_set(2u * row + 1u, high);
}
