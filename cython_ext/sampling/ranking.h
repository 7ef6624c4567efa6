/* Passes over a proposer's row of logits. They only steer drafts, so their sums need no fixed order or precision. */
#pragma once

#include "loops.h"

enum { DM_BEST = 8 };

/* The best columns so far, in order of score. Unused entries have a score of -inf. */
typedef struct {
    float scores[DM_BEST];
    int32_t columns[DM_BEST];
} dm_best;

DM_INLINE void dm_clear(dm_best *best) {
    for (int place = 0; place < DM_BEST; place++) best->scores[place] = -INFINITY, best->columns[place] = -1;
}

DM_INLINE void dm_offer(dm_best *best, float score, int32_t column) {
    if (!(score > best->scores[DM_BEST - 1])) return;
    int place = DM_BEST - 1;
    for (; place && best->scores[place - 1] < score; place--)
        best->scores[place] = best->scores[place - 1], best->columns[place] = best->columns[place - 1];
    best->scores[place] = score, best->columns[place] = column;
}

/* Finds the largest logits. They lie in the lanes with the largest maxima, so only those lanes are read again. */
DM_CLONED static void dm_largest(dm_row row, dm_best *best) {
    float maxima[DM_LANES];
    for (int lane = 0; lane < DM_LANES; lane++) maxima[lane] = -INFINITY;
    DM_EACH(row.size, maxima[lane] = row.logits[token] > maxima[lane] ? row.logits[token] : maxima[lane]);
    dm_best lanes;
    dm_clear(&lanes);
    for (int lane = 0; lane < DM_LANES; lane++) dm_offer(&lanes, maxima[lane], lane);
    float least = lanes.scores[DM_BEST - 1];
    dm_clear(best);
    for (int place = 0; place < DM_BEST && lanes.columns[place] >= 0; place++)
        for (int32_t column = lanes.columns[place]; column < row.size; column += DM_LANES)
            if (row.logits[column] >= least) dm_offer(best, row.logits[column], column);
}

/* Returns the sum of exp((logit - largest) * inverse) over the logits of at least `cutoff`, and counts those. */
DM_CLONED static float dm_sum_from(dm_row row, float cutoff, float inverse, int32_t *count) {
    float sums[DM_LANES] = {0}, total = 0;
    int32_t kept = 0;
    DM_EACH(row.size, {
        float logit = row.logits[token], weight = dm_exp((logit - row.largest) * inverse);
        sums[lane] += logit >= cutoff ? weight : 0;
        kept += logit >= cutoff;
    });
    for (int lane = 0; lane < DM_LANES; lane++) total += sums[lane];
    *count = kept;
    return total;
}

/* Finds the largest of logit + temperature * noise among the logits of at least `cutoff`. `least` is a lower bound on
 * the last of them, which spares most tokens their logarithms. */
DM_CLONED static void dm_largest_with_noise(dm_row row, const int32_t *ids, float cutoff, float temperature,
                                            uint64_t key, float least, dm_best *best) {
    dm_clear(best);
    for (int32_t start = 0; start < row.size; start += DM_LANES) {
        int32_t count = row.size - start < DM_LANES ? row.size - start : DM_LANES, hopefuls = 0;
        const float *logits = row.logits + start;
        float bounds[DM_LANES];
        for (int32_t lane = 0; lane < count; lane++) {
            bounds[lane] = logits[lane] + temperature * dm_noise_bound(key, ids ? ids[start + lane] : start + lane);
            hopefuls += (bounds[lane] >= least) & (logits[lane] >= cutoff);
        }
        for (int32_t lane = 0; hopefuls && lane < count; lane++) {
            if (!(bounds[lane] >= least && logits[lane] >= cutoff)) continue;
            float noise = dm_noise(key, ids ? ids[start + lane] : start + lane);
            dm_offer(best, logits[lane] + temperature * noise, start + lane);
            least = fmaxf(least, best->scores[DM_BEST - 1]);
        }
    }
}

/* Returns the column of a token, or -1. */
DM_CLONED static int32_t dm_column_of(const int32_t *ids, int32_t size, int32_t wanted) {
    if (!ids) return wanted >= 0 && wanted < size ? wanted : -1;
    for (int32_t start = 0; start < size; start += 4 * DM_LANES) {
        int32_t end = start + 4 * DM_LANES < size ? start + 4 * DM_LANES : size, found = 0;
        for (int32_t column = start; column < end; column++) found += ids[column] == wanted;
        for (int32_t column = start; found; column++)
            if (ids[column] == wanted) return column;
    }
    return -1;
}
