// Bit planes to counts, eight for each thread, as in ../bitshuffle.h. Rows start on a word.

struct Job {
    rows: InlineArray,
    frame_bytes: u32,
    block_bytes: u32,
    itemsize: u32,
}
var<storage, read> planes: array<u32>;
var<storage, read_write> counts: array<u32>;

// Bit j of a byte of word k becomes bit k of that byte of word j. `low` has words 0 to 3.
fn transpose_bits(low: ptr<function, vec4u>, high: ptr<function, vec4u>) {
    let nibbles = ((*low >> vec4u(4u)) ^ *high) & vec4u(0x0f0f0f0fu);
    *low = transpose_nibbles(*low ^ (nibbles << vec4u(4u)));
    *high = transpose_nibbles(*high ^ nibbles);
}

fn transpose_nibbles(words: vec4u) -> vec4u {
    let pairs = ((words.xy >> vec2u(2u)) ^ words.zw) & vec2u(0x33333333u);
    let paired = words ^ vec4u(pairs << vec2u(2u), pairs);
    let bits = ((paired.xz >> vec2u(1u)) ^ paired.yw) & vec2u(0x55555555u);
    return paired ^ vec4u(bits.x << 1u, bits.x, bits.y << 1u, bits.y);
}

fn four_planes(at: u32, step: u32) -> vec4u {
    return vec4u(planes_byte(at), planes_byte(at + step),
                 planes_byte(at + 2u * step), planes_byte(at + 3u * step));
}

fn store_four(word: u32, four: vec4u) {
    if job.itemsize == 1u {
        counts_set(word, four.x | (four.y << 8u) | (four.z << 16u) | (four.w << 24u));
    } else if job.itemsize == 2u {
        counts_set(word, four.x | (four.y << 16u));
        counts_set(word + 1u, four.z | (four.w << 16u));
    } else {
        for (var k = 0u; k < 4u; k++) { counts_set(word + k, four[k]); }
    }
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let eight = 8u * job.itemsize;
    let per_frame = ceil_div(job.frame_bytes, eight);
    let pitch = 4u * ceil_div(job.frame_bytes, 4u);
    let frame = thread / per_frame;
    let at = thread % per_frame * eight;
    let word = (listed(job.rows, frame) * pitch + at) / 4u;
    let shuffled_bytes = job.frame_bytes - job.frame_bytes % eight;
    if at == shuffled_bytes {
        for (var k = 0u; at + 4u * k < pitch; k++) {
            counts_set(word + k, planes_word((frame * pitch + at) / 4u + k));
        }
        return;
    }
    let block_start = at - at % job.block_bytes;
    let plane_bytes = min(job.block_bytes, shuffled_bytes - block_start) / eight;
    let first = frame * pitch + block_start + (at - block_start) / eight;
    var low = vec4u();
    var high = vec4u();
    for (var shift = 0u; shift < eight; shift += 8u) {
        low |= four_planes(first + shift * plane_bytes, plane_bytes) << vec4u(shift);
        high |= four_planes(first + (shift + 4u) * plane_bytes, plane_bytes) << vec4u(shift);
    }
    transpose_bits(&low, &high);
    store_four(word, low);
    store_four(word + job.itemsize, high);
}
