/* Writes the KV cache: applies the rotary embedding to new rows, and moves an accepted draft path into place. */

#define ROTATE_ROWS 32

#define LARGEST_HALF 65504.0f

INLINE char *page_keys(const dm_attention *layer, int page, int kv_head) {
    size_t head_elements = DM_PAGE * (layer->head_dim + layer->value_dim);
    return layer->cache + page * layer->page_bytes + kv_head * head_elements * layer->element_bytes;
}

/* The first element of a slot's key; the others follow DM_PAGE elements apart. */
INLINE char *slot_key(const dm_attention *layer, int slot, int kv_head) {
    return page_keys(layer, slot / DM_PAGE, kv_head) + slot % DM_PAGE * layer->element_bytes;
}

INLINE char *slot_value(const dm_attention *layer, int slot, int kv_head) {
    int elements = DM_PAGE * layer->head_dim + slot % DM_PAGE * layer->value_dim;
    return page_keys(layer, slot / DM_PAGE, kv_head) + elements * layer->element_bytes;
}

INLINE vec load_cached(int element_bytes, const char *from) { return element_bytes == 2 ? LOAD_HALVES(from) : load(from); }

/* Stores a head in the cache's element type. Values beyond float16's range saturate, since an infinity would become NaN
 * in attention. */
INLINE void store_head(const dm_attention *layer, void *to, const float *head) {
    for (int k = 0; k < layer->head_dim; k += LANES) {
        vec x = load(head + k), most = splat(LARGEST_HALF);
        if (layer->element_bytes == 2) STORE_HALVES((uint16_t *)to + k, choose(x > most, most, choose(x < -most, -most, x)));
        else store((float *)to + k, x);
    }
}

/* Copies a key, whose elements lie `stride` elements apart, to a slot. */
INLINE void copy_key(const dm_attention *layer, char *to, const char *from, int stride) {
    for (int k = 0; k < layer->head_dim; k++) {
        if (layer->element_bytes == 2) memmove(to + 2 * k * DM_PAGE, from + 2 * k * stride, 2);
        else memmove(to + 4 * k * DM_PAGE, from + 4 * k * stride, 4);
    }
}

static TARGET void move_task(const dm_attention *layer, const dm_batch *batch, int kv_head) {
    for (int move = 0; move < batch->moves; move++) {
        int from = batch->move_slots[2 * move], to = batch->move_slots[2 * move + 1];
        copy_key(layer, slot_key(layer, to, kv_head), slot_key(layer, from, kv_head), DM_PAGE);
        memmove(slot_value(layer, to, kv_head), slot_value(layer, from, kv_head), layer->head_dim * layer->element_bytes);
    }
}

static TARGET void normalize_head(float *head, const float *scale, int dim, float epsilon) {
    float squares = 0;
    for (int k = 0; k < dim; k++) squares += head[k] * head[k];
    float factor = 1.0f / sqrtf(squares / dim + epsilon);
    for (int k = 0; k < dim; k++) head[k] = head[k] * factor * scale[k];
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

/* Applies the rotary embedding, and writes keys and values to the cache. A row holds its queries, keys and values side
 * by side. Queries are rotated and scaled in place. */
static TARGET void rotate_task(const dm_op *op, const dm_batch *batch, int task) {
    const dm_attention *layer = &op->attention;
    int blocks = dm_ceil_div(batch->rows, ROTATE_ROWS), kv_head = task / blocks, first = task % blocks * ROTATE_ROWS;
    int dim = layer->head_dim, group = layer->heads / layer->kv_heads;
    for (int row = first; row < dm_min(first + ROTATE_ROWS, batch->rows); row++) {
        float *heads = cell(&op->in, row, 0), *key = heads + (layer->heads + kv_head) * dim;
        int position = batch->positions[row], slot = batch->slots[row];
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate_head(op, heads + head * dim, layer->query_norm, position, layer->query_scales[position]);
        if (layer->reads_only) continue;
        float *value = key + layer->kv_heads * dim;
        if (layer->value_norm) normalize_head(value, layer->value_norm, dim, op->epsilon);
        rotate_head(op, key, layer->key_norm, position, 1.0f);
        float converted[DM_MAX_HEAD_DIM];
        store_head(layer, converted, key);
        copy_key(layer, slot_key(layer, slot, kv_head), (const char *)converted, 1);
        store_head(layer, slot_value(layer, slot, kv_head), value);
    }
}
