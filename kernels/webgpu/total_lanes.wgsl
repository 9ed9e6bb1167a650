// A thread adds `per_thread` frames to the int64 totals of two neighbouring lanes.

struct Job {
    frames: u32,
    lanes: u32,
    per_thread: u32,
}
var<storage, read> values: array<u32>;
var<storage, read_write> totals: array<atomic<u32>>;

fn add_to(lane: u32, sums: vec4u) {
    let sum = sums.x + sums.y + sums.z + sums.w;
    if lane >= job.lanes { return; }
    if totals_add(2u * lane, sum) > ~sum { totals_add(2u * lane + 1u, 1u); }
}

fn run(thread: u32) {
    if thread >= job.threads { return; }
    let pairs = ceil_div(job.lanes, 2u);
    let lane = 2u * (thread % pairs);
    let first = thread / pairs * job.per_thread;
    let stop = min(first + job.per_thread, job.frames);
    var even = vec4u();
    var odd = vec4u();
    for (var frames = first + vec4u(0u, 1u, 2u, 3u); frames.x < stop; frames += vec4u(4u)) {
        let loaded = values_fours(2u * (min(frames, vec4u(stop - 1u)) * job.lanes + lane));
        let words = select(vec4u(), loaded, frames < vec4u(stop));
        even += words & vec4u(0xffffu);
        odd += words >> vec4u(16u);
    }
    add_to(lane, even);
    add_to(lane + 1u, odd);
}
