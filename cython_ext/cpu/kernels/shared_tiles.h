/* Multiplies many rows by a panel of quantized weights. Each BLOCK_GROUPS groups of the panel are unpacked into the L1
 * cache once, and all tiles share them.
 *
 * Only the unpacking depends on a type's bits. Types whose blocks have the same shape run the same multiplication, which
 * keeps the code small and quick to compile. */

#ifdef DOT_SQUARE
#define UNPAIRED SQUARES
#else
#define UNPAIRED UNPACKED
#endif

/* The state of a task, for the groups that are unpacked at present. */
typedef struct {
    unpacked_weights weights;
    const dm_op *op;
    const int *starts; /* each tile's first row, then the end */
    int column, tiles, first_group, groups;
    prefetcher ahead;
} shared_job;

/* Turns a group's codes into the operands of DOT_PAIRED, and finds the columns' offsets. */
INLINE void pair_codes(dm_type type, unpacked_weights *out, ptrdiff_t group, int side, uvec codes[8]) {
#ifdef DOT_PAIRED
    vec offset = splat(0);
    UNROLLED for (int part = 0; part < spans_of(type); part++) {
        ivec excess = {0};
        UNROLLED for (int quad = part * 8 / spans_of(type); quad < (part + 1) * 8 / spans_of(type); quad++) {
            if (!starts_pair(spans_of(type), quad)) continue;
            codes[quad] = (uvec)((bytes)codes[quad] - (int8_t)middle_of(type));
            codes[quad + 1] += EACH_BYTE(128 - middle_of(type)); /* which makes its sum with an input unsigned */
            excess = DOT_LANES(excess, codes[quad + 1], codes[quad]);
        }
        offset = VECTOR_FMA(-to_floats(excess), (vec)out->scales[group * spans_of(type) + part][side], offset);
    }
    out->offsets[group][side] = offset;
#endif
}

/* Gives a block's codes the form that the tiles read. A grid type's are in `out` already, and may need no change. */
INLINE void unpack_codes(dm_type type, int paired, const char *block, ptrdiff_t index, unpacked_weights *restrict out) {
    const dm_format *format = &DM_FORMATS[type];
    ROLLED for (ptrdiff_t round = 0; round < format->values / DM_GROUP / format->unroll; round++) {
        UNROLLED for (int step = 0; step < format->unroll; step++) EACH_SIDE {
            ptrdiff_t group = round * format->unroll + step;
            uvec codes[8];
            UNROLLED for (int quad = 0; quad < 8; quad++)
                codes[quad] = dm_has_grid(type) ? out->codes[group][quad][side] : operand_at(type, block, side, group, quad);
            if (can_pair(type) && paired) pair_codes(type, out, index + group, side, codes);
#ifdef DOT_SQUARE
            UNROLLED for (int quad = 0; quad < 8; quad += 2) {
                ivec low = (ivec)codes[quad], high = (ivec)codes[quad + 1];
                codes[quad] = (uvec)PICK_LANES(low, high, 0, 4, 1, 5);
                codes[quad + 1] = (uvec)PICK_LANES(low, high, 2, 6, 3, 7);
            }
#endif
            UNROLLED for (int quad = 0; quad < 8; quad++) out->codes[index + group][quad][side] = codes[quad];
        }
    }
}

INLINE void unpack_groups(dm_type type, int paired, const tile_job *job, shared_job *shared) {
    int block_groups = DM_FORMATS[type].values / DM_GROUP, blocks = is_scaled(type) ? 1 : shared->groups;
    ROLLED for (int index = 0; index < blocks; index++) {
        const char *block = slab_at(type, job, shared->first_group / block_groups + index);
        if (dm_has_grid(type)) {
            unpack_grid(&job->op->weight, block, shared->ahead.next, &shared->weights);
            shared->ahead.next.at += dm_slab_bytes(type, LANES) / DM_STREAMS;
            if (UNPAIRED != SQUARES && !(can_pair(type) && paired)) return;
        } else unpack_scales(type, block, index, &shared->weights);
        unpack_codes(type, paired, block, index, &shared->weights);
    }
}

/* Adds the unpacked groups' products to the sums, of which each tile has sharing_tile_rows rows.
 *
 * Tiles are compiled for two numbers of rows. Any other tile runs as the next larger of them. Its surplus rows read
 * the next group, or the spare room at the buffer's end, and their sums are never used. */
INLINE void multiply_unpacked(dm_type type, weight_form form, shared_job *job, vec sums[][2]) {
    const weight_view weights = {.unpacked = &job->weights};
    int groups = is_scaled(type) ? BLOCK_GROUPS : job->groups, most_rows = sharing_tile_rows(type);
    int fewer_rows = dm_max(1, most_rows - (form == SQUARES ? 2 : 1));
    prefetcher ahead = job->ahead;
    for (int tile = 0; tile < job->tiles; tile++, sums += most_rows) {
        int rows = job->starts[tile + 1] - job->starts[tile], stride = rows * group_words(type);
        const int32_t *inputs = tile_inputs(type, job->op, job->starts[tile]) + job->first_group * stride;
        /* The outputs have left the cache by now. Fetching them behind the last multiplications spares `finish` a wait. */
        if (job->first_group + groups == job->op->weight.inputs / DM_GROUP)
            for (int row = 0; row < rows; row++) EACH_SIDE prefetch(cell(&job->op->out, job->starts[tile] + row, job->column + side * LANES));
        if (rows > fewer_rows) add_groups(most_rows, type, form, &weights, groups, inputs, stride, &ahead, sums);
        else add_groups(fewer_rows, type, form, &weights, groups, inputs, stride, &ahead, sums);
    }
    job->ahead = ahead;
}

/* multiply_unpacked for tiles of up to `rows` rows. The grid types need this for few rows, since they have no tiles that
 * unpack in registers. */
INLINE void multiply_short(int rows, dm_type type, const shared_job *job, vec sums[][2]) {
    const weight_view weights = {.unpacked = &job->weights};
    prefetcher idle = {0};
    for (int tile = 0; tile < job->tiles; tile++, sums += sharing_tile_rows(type)) {
        int stride = (job->starts[tile + 1] - job->starts[tile]) * group_words(type);
        const int32_t *inputs = tile_inputs(type, job->op, job->starts[tile]) + job->first_group * stride;
        add_groups(UNPAIRED == SQUARES ? rows + rows % 2 : rows, type, UNPAIRED, &weights, BLOCK_GROUPS, inputs, stride, &idle, sums);
    }
}

INLINE int most_short_rows(dm_type type) { return dm_min(4, sharing_tile_rows(type) - 2); }
INLINE int longest_tile(const shared_job *job) { return dm_ceil_div(job->starts[job->tiles] - job->starts[0], job->tiles); }

/* Returns a number that is equal for types whose unpacked weights are multiplied alike. */
INLINE int shape_of(dm_type type, weight_form form) {
    int flags = is_scaled(type) | DM_FORMATS[type].has_min << 1 | is_widened(type) << 2;
    return flags | (form == PAIRED ? can_pair(type) : zero_of(type) != 0) << 3 | spans_of(type) << 4 | parts_of(type) << 6;
}

/* Returns the type whose multiplication serves `type`: the first of its shape. */
INLINE dm_type first_alike(dm_type type, weight_form form) {
#define IF_ALIKE(name, ...) shape_of(DM_##name, form) == shape_of(type, form) ? DM_##name:
    return DM_QUANTIZED_TYPES(IF_ALIKE) DM_GRID_TYPES(IF_ALIKE) type;
}

INLINE dm_type first_grid_alike(dm_type type, weight_form form) { return DM_GRID_TYPES(IF_ALIKE) type; }

#ifdef DOT_PAIRED
#define MAY_PAIR(type) can_pair(type)
#else
#define MAY_PAIR(type) 0
#endif

/* The conditions are constants, so most of these multiplications are empty, and are never called. */
#define SHARING_KERNELS(name, ...)                                                                                  \
    static TARGET void unpack_##name(int paired, const tile_job *job, shared_job *shared) {                         \
        unpack_groups(DM_##name, paired, job, shared);                                                              \
    }                                                                                                               \
    static TARGET void unpacked_##name(shared_job *job, vec sums[restrict][2]) {                                    \
        if (first_alike(DM_##name, UNPAIRED) == DM_##name) multiply_unpacked(DM_##name, UNPAIRED, job, sums);       \
    }                                                                                                               \
    static TARGET void paired_##name(shared_job *job, vec sums[restrict][2]) {                                      \
        if (MAY_PAIR(DM_##name) && first_alike(DM_##name, PAIRED) == DM_##name) multiply_unpacked(DM_##name, PAIRED, job, sums); \
    }
#define SHARING_ENTRY(name, ...) [DM_##name] = {unpack_##name, {unpacked_##name, paired_##name}},
DM_QUANTIZED_TYPES(SHARING_KERNELS)
DM_GRID_TYPES(SHARING_KERNELS)

#define SHORT_KERNEL(name, ...)                                                                                     \
    static TARGET void short_##name(shared_job *job, vec sums[restrict][2]) {                                       \
        if (first_grid_alike(DM_##name, UNPAIRED) != DM_##name) return;                                             \
        int most = most_short_rows(DM_##name);                                                                      \
        switch (longest_tile(job)) {                                                                                \
            ROWS_CASE(1, most, multiply_short, DM_##name, job, sums) ROWS_CASE(2, most, multiply_short, DM_##name, job, sums) \
            ROWS_CASE(3, most, multiply_short, DM_##name, job, sums) ROWS_CASE(4, most, multiply_short, DM_##name, job, sums) \
        }                                                                                                           \
    }
#define SHORT_ENTRY(name, ...) [DM_##name] = short_##name,
DM_GRID_TYPES(SHORT_KERNEL)
static void (*const SHORT[])(shared_job *, vec[][2]) = {DM_GRID_TYPES(SHORT_ENTRY)};

static const struct {
    void (*unpack)(int paired, const tile_job *, shared_job *);
    void (*multiply[2])(shared_job *, vec[][2]); /* [paired] */
} SHARING[] = {DM_QUANTIZED_TYPES(SHARING_ENTRY) DM_GRID_TYPES(SHARING_ENTRY)};

/* Multiplies all of a task's tiles by its panel. Each tile has sharing_tile_rows rows of `sums`. */
static __attribute__((noinline)) TARGET void multiply_shared(const tile_job *job, int panel, int paired, const int *starts, vec sums[][2]) {
    dm_type type = job->op->weight.type, alike = first_alike(type, paired ? PAIRED : UNPAIRED);
    int groups = job->op->weight.inputs / DM_GROUP, group_size = dm_slab_bytes(type, LANES) * DM_GROUP / DM_FORMATS[type].values;
    shared_job shared;
    shared.column = panel * PANEL, shared.op = job->op, shared.starts = starts, shared.tiles = job->tiles;
    shared.ahead = new_prefetcher(job->ahead, group_size, job->tiles, job->tiles);
    if (dm_has_grid(type)) shared.ahead.lines = 0; /* unpack_grid prefetches, since it can take longer than the tiles */
    void (*multiply)(shared_job *, vec[][2]) = SHARING[alike].multiply[paired];
    if (dm_has_grid(type) && !paired && longest_tile(&shared) <= most_short_rows(type)) multiply = SHORT[first_grid_alike(type, UNPAIRED)];
    memset(sums, 0, job->tiles * sharing_tile_rows(type) * sizeof sums[0]);
    for (shared.first_group = 0; shared.first_group < groups; shared.first_group += BLOCK_GROUPS) {
        shared.groups = dm_min(BLOCK_GROUPS, groups - shared.first_group);
        SHARING[type].unpack(paired, job, &shared);
        multiply(&shared, sums);
    }
}
