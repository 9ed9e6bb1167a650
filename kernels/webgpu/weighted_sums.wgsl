// A workgroup adds the weighted sums of four frames to their int64 totals. The frames share each load of
// the weights.

struct Job {
    weights: InlineArray, // `sets` rows of `pairs` pairs of int16. An odd last lane is paired with 0
    sets: u32,
    pairs: u32,
    frames: u32,
    lanes: u32,
    continues: u32, // 0 if the totals hold nothing yet
}
var<storage, read> values: array<u32>;
var<storage, read_write> totals: array<u32>;

const_assert WEIGHTED_FRAMES == 4u; // one in each component of a vec4

// A signed 64-bit number for each frame.
struct Wide {
    low: vec4u,
    high: vec4u,
}

// For each set and frame: the sums of bits 0-15, 16-31 and 32-63, which need no carry between threads.
const PIECES = 3u * 4u * 3u;
var<workgroup> pieces: array<atomic<u32>, PIECES>;

// A uint16 times an int16 fits an int32.
fn plus_product(sum: Wide, counts: vec4u, weight: i32) -> Wide {
    let product = vec4i(counts) * weight;
    let low = sum.low + bitcast<vec4u>(product);
    return Wide(low, sum.high + vec4u(low < sum.low) + bitcast<vec4u>(product >> vec4u(31u)));
}

fn plus_pair(sum: Wide, words: vec4u, at: u32) -> Wide {
    let weights = inline_data[job.weights + at];
    let even = plus_product(sum, words & vec4u(0xffffu), bitcast<i32>(weights << 16u) >> 16u);
    return plus_product(even, words >> vec4u(16u), bitcast<i32>(weights) >> 16u);
}

fn contribute(row: u32, sum: Wide) {
    if row >= job.sets { return; }
    for (var frame = 0u; frame < 4u; frame++) {
        let at = 3u * (4u * row + frame);
        atomicAdd(&pieces[at], sum.low[frame] & 0xffffu);
        atomicAdd(&pieces[at + 1u], sum.low[frame] >> 16u);
        atomicAdd(&pieces[at + 2u], sum.high[frame]);
    }
}

fn run(thread: u32) {
    let first = thread / WORKGROUP_THREADS * WEIGHTED_FRAMES;
    let local_thread = thread % WORKGROUP_THREADS;
    let starts = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(job.frames - 1u)) * 2u * job.lanes;
    // wgpu does not clear workgroup memory.
    if local_thread < PIECES { atomicStore(&pieces[local_thread], 0u); }
    workgroupBarrier();
    var first_sum = Wide();
    var second_sum = Wide();
    var third_sum = Wide();
    for (var pair = local_thread; pair < job.pairs; pair += WORKGROUP_THREADS) {
        let words = values_fours(starts + 4u * pair);
        first_sum = plus_pair(first_sum, words, pair);
        if job.sets > 1u { second_sum = plus_pair(second_sum, words, job.pairs + pair); }
        if job.sets > 2u { third_sum = plus_pair(third_sum, words, 2u * job.pairs + pair); }
    }
    contribute(0u, first_sum);
    contribute(1u, second_sum);
    contribute(2u, third_sum);
    workgroupBarrier();

    let frame = first + local_thread % 4u;
    if local_thread / 4u >= job.sets || frame >= job.frames { return; }
    let word = 2u * (frame * job.sets + local_thread / 4u);
    let before = job.continues * totals_word(word);
    let lowest = atomicLoad(&pieces[3u * local_thread]) + (before & 0xffffu);
    let middle = atomicLoad(&pieces[3u * local_thread + 1u]) + (before >> 16u) + (lowest >> 16u);
    let high = atomicLoad(&pieces[3u * local_thread + 2u])
        + job.continues * totals_word(word + 1u) + (middle >> 16u);
    totals_set(word, (lowest & 0xffffu) | (middle << 16u));
    totals_set(word + 1u, high);
}
