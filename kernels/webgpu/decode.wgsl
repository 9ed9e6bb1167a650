// Decoding streams of either codec, which supplies open_stream, next_value and FINAL_STATE.
// A thread takes two neighbouring columns, since it must write whole words, and so rows start on a word.
// A fault is block * columns + column.

struct Job {
    blocks: Given, // as in blocks.wgsl
    first_rows: Given,
    lanes: Given,
    columns: u32,
}
var<storage, read> tables: array<u32>;
var<storage, read_write> values: array<u32>;

// `at` may pass `end`. What is read there is of no use, and ended_well reports it.
struct Reader {
    at: u32,
    end: u32,
    word: u32, // the one that holds the byte at `at`
    model: u32,
    table: u32, // where the model's starts in `tables`
    state: u32,
    offset: u32, // a stream's constant, or its centre
    is_sound: bool,
}

fn next_byte(reader: ptr<function, Reader>) -> u32 {
    let value = ((*reader).word >> ((*reader).at % 4u * 8u)) & 0xffu;
    (*reader).at++;
    if (*reader).at % 4u == 0u { (*reader).word = data_word((*reader).at / 4u); }
    return value;
}

fn next_u16(reader: ptr<function, Reader>) -> u32 {
    let low = next_byte(reader);
    return low | (next_byte(reader) << 8u);
}

fn find_stream(block: Block, column: u32) -> Reader {
    let lane = listed(job.lanes, column);
    let start = boundaries_bytes(block.boundaries + 4u * lane);
    let stop = boundaries_bytes(block.boundaries + 4u * lane + 4u);
    var reader = Reader();
    reader.is_sound = start <= stop && stop <= block.size;
    reader.at = block.data + select(0u, start, reader.is_sound);
    reader.end = block.data + select(0u, stop, reader.is_sound);
    reader.word = data_word(reader.at / 4u);
    reader.model = tags_byte(block.tags + lane);
    reader.table = block.table / 4u;
    open_stream(&reader);
    return reader;
}

fn ended_well(reader: Reader) -> bool {
    return reader.is_sound && reader.at == reader.end && reader.state == FINAL_STATE;
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let pairs = parts_of(job.columns, 2u);
    let index = thread / pairs;
    let block = block_at(index);
    let column = 2u * (thread % pairs);
    let beside = min(column + 1u, job.columns - 1u);
    var even = find_stream(block, column);
    var odd = find_stream(block, beside);
    var word = given[job.first_rows + index] * pairs + thread % pairs;
    for (var frame = 0u; frame < block.frames; frame++) {
        let low = next_value(&even, frame);
        values_set(word, low | (next_value(&odd, frame) << 16u));
        word += pairs;
    }
    if !ended_well(even) { report_fault(index * job.columns + column); }
    if !ended_well(odd) { report_fault(index * job.columns + beside); }
}
