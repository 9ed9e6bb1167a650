// Finding the stream that a part of the output belongs to, among job.streams.

var<storage, read> boundaries: array<u32>;

// Returns the last stream that starts at or before `at`, which passes over the empty ones.
fn stream_at(at: u32, boundary_words: u32) -> u32 {
    var found = 0u;
    for (var step = 1u << firstLeadingBit(job.streams); step > 0u; step /= 2u) {
        if found + step < job.streams && boundaries_word((found + step) * boundary_words) <= at {
            found += step;
        }
    }
    return found;
}
