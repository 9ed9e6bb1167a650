// Decoding streams of either codec, which supplies open_stream, next_value and FINAL_STATE.
// A thread takes two neighbouring columns, since it must write whole words, and so rows start on a word.
// A fault is block * columns + column.

struct Job {
    blocks: InlineArray, // as in blocks.wgsl
    first_rows: InlineArray,
    lanes: InlineArray,
    columns: u32,
}
var<storage, read> tables: array<u32>;
var<storage, read_write> values: array<u32>;

// `at` may pass `end`. What is read there is of no use, and ended_cleanly reports it.
struct Reader {
    at: u32,
    end: u32,
    words: vec3u, // from the one that holds the byte at `at`. The last is loaded a step before its use
    model: u32,
    table: u32, // where the model's starts in `tables`
    state: u32,
    step: u32, // the table's entry for the state, if the codec loads it ahead
    offset: u32, // a stream's constant, or its centre
    is_valid: bool,
}

fn four_bytes(reader: Reader) -> u32 { return bytes_across(reader.words.x, reader.words.y, reader.at % 4u); }

// Moves the reader on by up to four bytes.
fn advance(reader: ptr<function, Reader>, count: u32) {
    let leaves_word = (*reader).at % 4u + count >= 4u;
    (*reader).at += count;
    if leaves_word { (*reader).words = vec3u((*reader).words.yz, data_word((*reader).at / 4u + 2u)); }
}

// Reads 1 to 4 bytes.
fn next_bytes(reader: ptr<function, Reader>, count: u32) -> u32 {
    let bytes = four_bytes(*reader);
    advance(reader, count);
    return low_bytes(bytes, count);
}

fn find_stream(block: Block, column: u32) -> Reader {
    let lane = listed(job.lanes, column);
    let start = boundaries_bytes(block.boundaries + 4u * lane);
    let stop = boundaries_bytes(block.boundaries + 4u * lane + 4u);
    var reader = Reader();
    reader.is_valid = start <= stop && stop <= block.size;
    reader.at = block.data + select(0u, start, reader.is_valid);
    reader.end = block.data + select(0u, stop, reader.is_valid);
    reader.words = data_sixteen(reader.at - reader.at % 4u).xyz;
    reader.model = tags_byte(block.tags + lane);
    reader.table = block.table / 4u;
    open_stream(&reader);
    return reader;
}

fn ended_cleanly(reader: Reader) -> bool {
    return reader.is_valid && reader.at == reader.end && reader.state == FINAL_STATE;
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let pairs = ceil_div(job.columns, 2u);
    let index = thread / pairs;
    let block = block_at(index);
    let column = 2u * (thread % pairs);
    let beside = min(column + 1u, job.columns - 1u);
    var even = find_stream(block, column);
    var odd = find_stream(block, beside);
    var word = inline_data[job.first_rows + index] * pairs + thread % pairs;
    for (var frame = 0u; frame < block.frames; frame++) {
        let low = next_value(&even, frame);
        values_set(word, low | (next_value(&odd, frame) << 16u));
        word += pairs;
    }
    if !ended_cleanly(even) { report_fault(index * job.columns + column); }
    if !ended_cleanly(odd) { report_fault(index * job.columns + beside); }
}
