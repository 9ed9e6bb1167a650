// Gives each lane its table and centre, as in ../compact.h, and adds its tokens to that table's histogram.
// Uses compact.wgsl

struct Job {
    frames: u32,
}
var<storage, read> values: array<u32>;
// Every lane's choice of table, then every centre, then every maximum.
var<storage, read_write> statistics: array<u32>;
var<storage, read_write> histograms: array<atomic<u32>>;

fn choose_table(sum: u32, squares: u32) -> u32 {
    let frames = job.frames;
    let mean = sum * TOKEN_MEAN_SCALE / frames;
    let octave = firstLeadingBit(mean | 1u);
    var level = 32u + mean / (2u * TOKEN_MEAN_SCALE);
    if octave < 2u {
        level = mean;
    } else if octave < 12u {
        level = 2u * octave + ((mean >> (octave - 1u)) & 1u);
    } else if octave < 16u {
        level = 4u * (octave - 6u) + ((mean >> (octave - 2u)) & 3u);
    }
    // squares * frames - sum^2 needs 64 bits. Taken about the whole part of the mean it is
    // spread * frames - rest^2, and a spread from 2^19 up passes both tests whatever it is.
    let whole = sum / frames;
    let rest = sum % frames;
    let spread = min(squares + whole * whole * frames - 2u * whole * sum, 0x80000u);
    let variance = spread * frames - rest * rest;
    let usual = min(sum, 8u * frames) * frames;
    return 3u * level + u32(2u * variance > 3u * usual) + u32(variance > 4u * usual);
}

fn run(lane: u32) {
    let lanes = job.threads;
    if lane >= lanes { return; }
    var sum = 0u;
    var maximum = 0u;
    for (var frame = 0u; frame < job.frames; frame++) {
        let value = values_u16(frame * lanes + lane);
        sum += value;
        maximum = max(maximum, value);
    }
    let mean = (sum + job.frames / 2u) / job.frames;
    var distance_sum = 0u;
    for (var frame = 0u; frame < job.frames && mean >= PLAIN_TOKENS; frame++) {
        let value = values_u16(frame * lanes + lane);
        distance_sum += max(value, mean) - min(value, mean);
    }
    let centred = mean >= PLAIN_TOKENS && CENTRING_RATIO * distance_sum <= mean * job.frames;

    var counts = array<u32, TOKENS>();
    var token_sum = 0u;
    var squares = 0u;
    for (var frame = 0u; frame < job.frames; frame++) {
        let value = values_u16(frame * lanes + lane);
        let token = token_of(select(value, fold(value, mean), centred));
        counts[token]++;
        token_sum += token;
        squares += token * token;
    }
    let centred_choice = FIRST_CENTRED_TABLE + token_sum / job.frames;
    let choice = select(choose_table(token_sum, squares), centred_choice, centred);
    for (var token = 0u; token < TOKENS; token++) {
        if counts[token] != 0u { histograms_add(choice * TOKENS + token, counts[token]); }
    }
    statistics_set(lane, choice);
    statistics_set(lanes + lane, mean);
    statistics_set(2u * lanes + lane, maximum);
}
