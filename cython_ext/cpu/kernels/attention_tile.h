/* Attention of a tile of queries over one split: the scores, their softmax weights, and the weighted sum of the values.
 *
 * Both products work on words, which are floats or, if `paired`, pairs of int16. Scores are in bits: they include a
 * factor of log2(e), so that a weight is a power of two. */

#if LANES == 16 || defined(__aarch64__)
#define TILE_QUERIES 12 /* 24 sums in 32 registers */
#else
#define TILE_QUERIES 6
#endif
/* The stored keys that can have a position in one split: the trunk's, and every drafted node's. */
#define MOST_KEYS (DM_SPLIT + DM_MAX_NODES + 1)
#define SCORES_STRIDE (MOST_KEYS + 16)
#define SUMS_STRIDE (DM_MAX_HEAD_DIM + 16)
#define KEYS_STEP (PANEL > DM_PAGE ? PANEL : DM_PAGE)

/* What to prefetch during one of the two products: for each page that it reads, the keys or the values of another. */
typedef struct {
    const char *const *pages;
    int offset; /* in each page, of the tile's share */
    int step;   /* the bytes to advance for each 64 that the tile reads */
} prefetches;

/* A tile's work on a split. Key 0 is the one that is stored at the split's first position. */
typedef struct {
    const dm_attention *layer;
    const char *pages[MOST_KEYS / DM_PAGE];
    prefetches with_keys, with_values;
    int first, end; /* the keys that any query of the tile attends to, widened to multiples of KEYS_STEP */
    const int32_t *queries; /* [word][TILE_QUERIES] */
    const float *query_scales;
    _Alignas(64) float scores[TILE_QUERIES][SCORES_STRIDE]; /* the weights then replace them */
    _Alignas(64) float sums[TILE_QUERIES][SUMS_STRIDE]; /* as dm_partial_width describes */
    float weight_scales[TILE_QUERIES];
} attention_tile;

/* Only one of the two is in use. With a single type and casts, GCC would keep both forms, and run out of registers. */
typedef struct {
    ivec of_pairs;
    vec of_floats;
} dot_products;

/* sums[row] += word of the row * the two vectors. Each lane of each row is its own chain of additions. */
INLINE void add_products(int rows, int paired, dot_products sums[][2], const void *words, size_t row_bytes,
                         const char *low, const char *high) {
    vec sides[2] = {load(low), load(high)};
    UNROLLED for (int row = 0; row < rows; row++) {
        int32_t word;
        memcpy(&word, (const char *)words + row * row_bytes, sizeof word);
        ivec factor = word + (ivec){0};
        UNROLLED for (int side = 0; side < 2; side++) {
            dot_products *sum = &sums[row][side];
            if (paired) sum->of_pairs = dot_pairs(sum->of_pairs, (ivec)sides[side], factor);
            else sum->of_floats = VECTOR_FMA((vec)factor, sides[side], sum->of_floats);
        }
    }
}

INLINE void score_keys(int rows, int paired, attention_tile *restrict tile) {
    ptrdiff_t words = key_words(tile->layer), step = tile->with_keys.step;
    for (unsigned key = tile->first; key < (unsigned)tile->end; key += PANEL) {
        const char *keys[2], *ahead[2];
        dot_products sums[TILE_QUERIES][2];
        UNROLLED for (int side = 0; side < 2; side++) {
            unsigned own = key + side * LANES;
            keys[side] = tile->pages[own / DM_PAGE] + paired * SCALES_BYTES + 4 * (own % DM_PAGE);
            ahead[side] = tile->with_keys.pages[own / DM_PAGE] + tile->with_keys.offset;
            UNROLLED for (int row = 0; row < rows; row++) sums[row][side] = (dot_products){0};
        }
        for (ptrdiff_t k = 0; k < words; k++) {
            prefetch(ahead[0] + k * step);
            if (LANES == DM_PAGE) prefetch(ahead[1] + k * step);
            add_products(rows, paired, sums, tile->queries + k * TILE_QUERIES, 4, keys[0] + k * 4 * DM_PAGE, keys[1] + k * 4 * DM_PAGE);
        }
        UNROLLED for (int side = 0; side < 2; side++) {
            if (paired) prefetch(ahead[side] + words * step);
            vec key_scales = paired ? load(keys[side] - SCALES_BYTES) : splat(1);
            UNROLLED for (int row = 0; row < rows; row++) {
                vec score = paired ? to_floats(sums[row][side].of_pairs) * key_scales : sums[row][side].of_floats;
                store(tile->scores[row] + key + side * LANES, score * splat(tile->query_scales[row]));
            }
        }
    }
}

INLINE void sum_values(int rows, int paired, attention_tile *restrict tile) {
    const int page_words = DM_PAGE >> paired;
    ptrdiff_t dim = tile->layer->value_dim, values = values_offset(tile->layer) + paired * SCALES_BYTES;
    ptrdiff_t step = tile->with_values.step * PANEL / 16;
    for (ptrdiff_t column = 0; column < dim; column += PANEL) {
        ptrdiff_t ahead_offset = tile->with_values.offset + column / PANEL * page_words * step;
        const float *weights = tile->scores[0] + tile->first;
        dot_products sums[TILE_QUERIES][2];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (dot_products){0};
        for (int page = tile->first / DM_PAGE; page < tile->end / DM_PAGE; page++) {
            const char *value = tile->pages[page] + values + 4 * column;
            const char *ahead = tile->with_values.pages[page] + ahead_offset;
            _Pragma("GCC unroll 1") for (int k = 0; k < page_words; k++, weights++, value += 4 * dim, ahead += step) {
                prefetch(ahead);
                if (LANES == 16) prefetch(ahead + step / 2);
                add_products(rows, paired, sums, weights, sizeof tile->scores[0], value, value + 4 * LANES);
            }
            if (paired) prefetch(ahead);
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int side = 0; side < 2; side++)
                store(tile->sums[row] + column + side * LANES,
                      paired ? to_floats(sums[row][side].of_pairs) * splat(tile->weight_scales[row]) : sums[row][side].of_floats);
    }
}

/* Calls `function(rows, paired, tile)` with constants, so that its sums stay in registers. Few sizes of tile are
 * compiled, and the rows past `count` are wasted. */
#define WITH_TILE_ROWS(function, count, paired, tile)                     \
    if (count == 1) function(1, paired, tile);                            \
    else if (count == 2) function(2, paired, tile);                       \
    else if (count <= 4) function(4, paired, tile);                       \
    else if (count <= 6 || TILE_QUERIES == 6) function(6, paired, tile);  \
    else if (count <= 8) function(TILE_QUERIES * 2 / 3, paired, tile);    \
    else if (count <= 10) function(TILE_QUERIES * 5 / 6, paired, tile);   \
    else function(TILE_QUERIES, paired, tile);
#define TILE_KERNEL(name, function, paired)                                                 \
    static TARGET __attribute__((noinline)) void name(attention_tile *tile, int count) {    \
        WITH_TILE_ROWS(function, count, paired, tile)                                       \
    }
TILE_KERNEL(score_floats, score_keys, 0)
TILE_KERNEL(score_pairs, score_keys, 1)
TILE_KERNEL(sum_floats, sum_values, 0)
TILE_KERNEL(sum_pairs, sum_values, 1)

/* 1 + 2^x, for x up to 0. The 1 rounds the power to a multiple of 2^-23, which the result's low bits count. The power
 * is off by at most 1.1e-4 of itself if `paired`, which is less than a value's rounding, and otherwise by float32's. */
INLINE vec one_plus_power(int paired, vec x) {
    static const float coarse[] = {0.0550089297f, 0.242210972f, 0.693282929f, 1};
    static const float fine[] = {1.5353362e-4f, 1.33988747e-3f, 9.61843736e-3f, 0.0555033247f, 0.240226479f, 0.693147203f, 1};
    const vec rounder = splat(0x1.8p23f + 127);
    x = VECTOR_MAX(splat(-30.0f), x); /* a NaN passes */
    vec shifted = x + rounder, fraction = x - (shifted - rounder), series = splat(paired ? coarse[0] : fine[0]);
    int terms = paired ? 4 : 7;
    UNROLLED for (int term = 1; term < terms; term++)
        series = VECTOR_FMA(series, fraction, splat(paired ? coarse[term] : fine[term]));
    return VECTOR_FMA(series, (vec)((uvec)shifted << 23), splat(1));
}

/* Turns the scores of `count` queries into weights of at most 1. Every sum here is of integers, so a weight does not
 * depend on where its key is stored. Each step loops over the queries, whose reductions then overlap. */
INLINE void weigh_scores(int paired, int keys, attention_tile *restrict tile, int count) {
    const uint32_t one = 0x3f800000;
    _Alignas(64) float value_scales[MOST_KEYS];
    int dim = tile->layer->value_dim, first = tile->first;
    uvec totals[TILE_QUERIES], largest[TILE_QUERIES];
    for (int q = 0; q < count; q++) {
        const float *scores = tile->scores[q] + first;
        vec low = load(scores), high = load(scores + LANES);
        for (int k = PANEL; k < keys; k += PANEL)
            low = VECTOR_MAX(low, load(scores + k)), high = VECTOR_MAX(high, load(scores + k + LANES));
        tile->sums[q][dim] = ceilf(largest_float(VECTOR_MAX(low, high)));
    }
    for (int k = 0; paired && k < keys; k += DM_PAGE)
        memcpy(value_scales + k, tile->pages[(first + k) / DM_PAGE] + values_offset(tile->layer), SCALES_BYTES);
    for (int q = 0; q < count; q++) {
        float *scores = tile->scores[q] + first;
        vec shift = splat(tile->sums[q][dim]);
        uvec total = {0}, most = {0};
        for (int k = 0; k < keys; k += LANES) {
            vec raised = one_plus_power(paired, load(scores + k) - shift);
            vec weights = paired ? VECTOR_FMA(raised, load(value_scales + k), -load(value_scales + k)) : raised - splat(1);
            store(scores + k, weights);
            total += (uvec)raised;
            if (paired) most = max_words(most, (uvec)weights); /* as a word, a NaN is the largest */
        }
        totals[q] = total, largest[q] = most;
    }
    float sizes[TILE_QUERIES];
    for (int q = 0; q < count; q++) {
        tile->sums[q][dim + 1] = (float)(int32_t)(sum_of_words(totals[q]) - keys * one) * 0x1p-23f;
        if (paired) sizes[q] = float_of_bits(largest_word(largest[q]));
    }
    for (int q = 0; paired && q < count; q++) {
        float *weights = tile->scores[q] + first;
        tile->weight_scales[q] = store_scaled(weights, weights, keys, sizes[q], LARGEST_WEIGHT);
    }
}

static TARGET __attribute__((noinline)) void weigh_tile(attention_tile *tile, int count) {
    int keys = tile->end - tile->first;
    if (!is_paired(tile->layer)) weigh_scores(0, keys, tile, count);
    else if (keys == DM_SPLIT) weigh_scores(1, DM_SPLIT, tile, count);
    else weigh_scores(1, keys, tile, count);
}
