/* Sums along and across a tile's rows. Compilers use half of a vector for these, or go through memory. */
#include "vectors.h"

/* Four frames share each load of the weights, and give a vector of sums. */
VECTOR_INLINE void weigh_four(const WeighJob *job, u64 first, u32 sets, bool is_whole) {
    const u16 *rows[4];
    UNROLLED for (u64 k = 0; k < 4; k++)
        rows[k] = job->values + QEM_MIN(first + k, job->frames - 1) * TILE_STRIDE;
    Words sums[SETS_AT_ONCE][4] = {{{0}}};
    for (u64 pixel = 0; pixel < job->pixels; pixel += HALF_LANES)
        UNROLLED for (int k = 0; k < 4; k++) {
            Halves values = load_halves(rows[k] + pixel);
            if (!is_whole) values = values >> (u16)job->shift & 0xff;
            UNROLLED for (u32 set = 0; set < sets; set++)
                sums[set][k] = add_products(sums[set][k], values, load_halves(job->weights[set] + pixel));
        }
    UNROLLED for (u32 set = 0; set < sets; set++) store_totals(job->sums[set] + first, sums[set]);
}

VECTOR_TARGET static void weigh_rows(const WeighJob *given) {
    WeighJob job = *given; /* a copy, which no store can change */
    for (u64 first = 0; first < job.frames; first += 4) {
        if (job.sets == 1 && job.is_whole) weigh_four(&job, first, 1, true);
        else if (job.sets == 1) weigh_four(&job, first, 1, false);
        else if (job.is_whole) weigh_four(&job, first, SETS_AT_ONCE, true);
        else weigh_four(&job, first, SETS_AT_ONCE, false);
    }
}

VECTOR_TARGET static LaneTotals total_lanes(const u16 *values, u64 frames) {
    Halves sums[PAIRS] = {{0}}, lowest[PAIRS], highest[PAIRS] = {{0}};
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) lowest[pair] = all_halves(0xffff);
    QEM_ACROSS_LANES for (u64 frame = 0; frame < frames; frame++)
        UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
            Halves loaded = load_halves(values + frame * TILE_STRIDE + pair * HALF_LANES);
            sums[pair] += loaded;
            lowest[pair] = lesser(lowest[pair], loaded);
            highest[pair] = greater(highest[pair], loaded);
        }
    LaneTotals totals;
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
        store_halves(totals.sums + pair * HALF_LANES, sums[pair]);
        store_halves(totals.lowest + pair * HALF_LANES, lowest[pair]);
        store_halves(totals.highest + pair * HALF_LANES, highest[pair]);
    }
    return totals;
}
