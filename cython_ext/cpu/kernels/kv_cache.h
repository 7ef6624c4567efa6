/* Writes the KV cache: applies the rotary embedding to new rows, and moves an accepted draft path into place. */

#include "pairs.h"

#define ROTATE_ROWS 32
#define ROTATE_LEAD 4 /* how many rows ahead a task prefetches */

/* In an int16 cache, a key or a query is scaled to this Euclidean length, so that their dot product fits an int32. */
#define KEY_LENGTH 32760
/* A value and a split's softmax weights are scaled to these magnitudes, so that their weighted sum fits an int32. */
#define LARGEST_VALUE 2047
#define LARGEST_WEIGHT 8191
_Static_assert((int64_t)DM_SPLIT * LARGEST_VALUE * LARGEST_WEIGHT <= INT32_MAX, "a split's sums would overflow");
#define SCALES_BYTES (4 * DM_PAGE)
#define LEAST_SCALED 1e-18f /* anything smaller counts as 0, which keeps the scales clear of subnormals */

INLINE int is_paired(const dm_attention *layer) { return layer->element_bytes == 2; }
INLINE int key_words(const dm_attention *layer) { return layer->head_dim * layer->element_bytes / 4; }
INLINE int scales_bytes(const dm_attention *layer) { return is_paired(layer) * SCALES_BYTES; }
/* Where the values' half of a head's page starts. */
INLINE int values_offset(const dm_attention *layer) { return scales_bytes(layer) + DM_PAGE * 4 * key_words(layer); }

INLINE char *head_page(const dm_attention *layer, int page, int kv_head) {
    return layer->cache + page * layer->page_bytes + kv_head * dm_head_page_bytes(layer->head_dim, layer->element_bytes);
}

/* Where one token lies in the cache. Its key's words are DM_PAGE words apart, and its value's elements one word. */
typedef struct {
    char *key, *value;
    float *key_scale, *value_scale; /* only in an int16 cache */
} cache_slot;

INLINE cache_slot slot_of(const dm_attention *layer, int slot, int kv_head) {
    char *keys = head_page(layer, slot / DM_PAGE, kv_head), *values = keys + values_offset(layer);
    int index = slot % DM_PAGE, byte = index * layer->element_bytes, scales = scales_bytes(layer);
    return (cache_slot){keys + scales + 4 * index, values + scales + byte / 4 * 4 * layer->value_dim + byte % 4,
                        (float *)keys + index, (float *)values + index};
}

/* Copies `count` items of `size` bytes. The strides are in bytes. */
INLINE void copy_items(char *to, size_t to_stride, const void *from, size_t from_stride, int count, size_t size) {
    _Pragma("GCC unroll 8") for (int k = 0; k < count; k++) memmove(to + k * to_stride, (const char *)from + k * from_stride, size);
}

static TARGET void move_task(const dm_attention *layer, const dm_batch *batch, int kv_head) {
    for (int move = 0; move < batch->moves; move++) {
        cache_slot from = slot_of(layer, batch->move_slots[2 * move], kv_head);
        cache_slot to = slot_of(layer, batch->move_slots[2 * move + 1], kv_head);
        copy_items(to.key, 4 * DM_PAGE, from.key, 4 * DM_PAGE, key_words(layer), 4);
        if (is_paired(layer)) {
            copy_items(to.value, 4, from.value, 4, layer->head_dim, 2);
            *to.key_scale = *from.key_scale;
            *to.value_scale = *from.value_scale;
        } else {
            memmove(to.value, from.value, layer->head_dim * sizeof(float));
        }
    }
}

/* Stores `values` as int16, scaled so that `size` becomes `limit`. Returns the scale that undoes this. */
INLINE float store_scaled(void *to, const float *values, int count, float size, float limit) {
    store_rounded(to, values, count, size < LEAST_SCALED ? 0 : limit / size);
    return size < LEAST_SCALED ? 0 : size * (1 / limit);
}

/* Rounds a key or a query to int16, and returns its scale. */
static TARGET float round_head(void *to, const float *head, int dim) {
    return store_scaled(to, head, dim, sqrtf(dot_product(head, head, dim)), KEY_LENGTH);
}

static TARGET void write_slot(const dm_attention *layer, cache_slot slot, float *key, float *value) {
    int dim = layer->head_dim;
    uvec magnitudes = {0};
    for (int k = 0; k < dim; k += LANES) magnitudes = max_words(magnitudes, (uvec)load(value + k) & INT32_MAX);
    float largest = float_of_bits(largest_word(magnitudes));
    /* Attention masks a value by a weight of 0, which would not hide a NaN. So the key carries the NaN instead, and only
     * the queries that attend to it get NaN. */
    if (!isfinite(largest)) {
        memset(value, 0, dim * sizeof(float));
        largest = 0;
        key[0] = NAN;
    }
    if (!is_paired(layer)) {
        copy_items(slot.key, 4 * DM_PAGE, key, 4, dim, 4);
        memcpy(slot.value, value, dim * sizeof(float));
        return;
    }
    int16_t rounded[DM_MAX_HEAD_DIM];
    *slot.key_scale = round_head(rounded, key, dim);
    copy_items(slot.key, 4 * DM_PAGE, rounded, 4, dim / 2, 4);
    *slot.value_scale = store_scaled(rounded, value, dim, largest, LARGEST_VALUE);
    copy_items(slot.value, 4, rounded, 2, dim, 2); /* another task may be writing the other half of these words */
}

static TARGET void normalize_head(float *head, const float *scale, int dim, float epsilon) {
    vec factor = splat(1.0f / sqrtf(dot_product(head, head, dim) / dim + epsilon));
    for (int k = 0; k < dim; k += LANES) store(head + k, load(head + k) * factor * load(scale + k));
}

static TARGET void rotate_head(const dm_op *op, float *restrict head, const float *norm, int position, float factor) {
    int half = op->attention.head_dim / 2;
    const float *restrict cosines = op->attention.rotations + (size_t)position * 2 * half;
    if (norm) normalize_head(head, norm, 2 * half, op->epsilon);
    for (int k = 0; k < half; k++) {
        float first = head[k], second = head[half + k], cosine = cosines[k], sine = cosines[half + k];
        head[k] = (first * cosine - second * sine) * factor;
        head[half + k] = (second * cosine + first * sine) * factor;
    }
}

INLINE void prefetch_bytes(const void *start, size_t count) {
    for (size_t byte = 0; byte < count; byte += 64) __builtin_prefetch((const char *)start + byte);
}

/* A task reads a few lines of each row and of each page, which the processor would not foresee. */
INLINE void prefetch_row(const dm_op *op, const dm_batch *batch, int row, int kv_head) {
    const dm_attention *layer = &op->attention;
    int dim = layer->head_dim, group = layer->heads / layer->kv_heads, slot = batch->slots[row];
    const float *heads = cell(&op->in, row, 0);
    prefetch_bytes(heads + kv_head * group * dim, group * dim * sizeof(float));
    if (layer->reads_only) return;
    prefetch_bytes(heads + (layer->heads + kv_head) * dim, dim * sizeof(float));
    prefetch_bytes(heads + (layer->heads + layer->kv_heads + kv_head) * dim, dim * sizeof(float));
    prefetch_bytes(slot_of(layer, slot, kv_head).value, 4 * dim);
    if (slot % DM_PAGE == 0) prefetch_bytes(head_page(layer, slot / DM_PAGE, kv_head), values_offset(layer));
}

/* Applies the rotary embedding, and writes keys and values to the cache. A row holds its queries, keys and values side
 * by side. Queries are rotated and scaled in place. */
static TARGET void rotate_task(const dm_op *op, const dm_batch *batch, int task) {
    const dm_attention *layer = &op->attention;
    int blocks = dm_ceil_div(batch->rows, ROTATE_ROWS), kv_head = task / blocks, first = task % blocks * ROTATE_ROWS;
    int dim = layer->head_dim, group = layer->heads / layer->kv_heads;
    int end = dm_min(first + ROTATE_ROWS, batch->rows);
    for (int row = first; row < dm_min(first + ROTATE_LEAD, end); row++) prefetch_row(op, batch, row, kv_head);
    for (int row = first; row < end; row++) {
        if (row + ROTATE_LEAD < end) prefetch_row(op, batch, row + ROTATE_LEAD, kv_head);
        float *heads = cell(&op->in, row, 0), *key = heads + (layer->heads + kv_head) * dim;
        int position = batch->positions[row], slot = batch->slots[row];
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate_head(op, heads + head * dim, layer->query_norm, position, layer->query_scales[position]);
        if (layer->reads_only) continue;
        float *value = key + layer->kv_heads * dim;
        if (layer->value_norm) normalize_head(value, layer->value_norm, dim, op->epsilon);
        rotate_head(op, key, layer->key_norm, position, 1.0f);
        write_slot(layer, slot_of(layer, slot, kv_head), key, value);
    }
}
