// Finding the run that a part of the output belongs to, among job.runs.

var<storage, read> boundaries: array<u32>;

// The last that starts at or before `at`, which passes over the empty ones.
fn run_at(at: u32, boundary_words: u32) -> u32 {
    var found = 0u;
    for (var step = 1u << firstLeadingBit(job.runs); step > 0u; step /= 2u) {
        if found + step < job.runs && boundaries_word((found + step) * boundary_words) <= at { found += step; }
    }
    return found;
}
