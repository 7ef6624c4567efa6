/* Decodes the types that store indices into a grid: IQ1_M, IQ2 and IQ3. formats.h has the layout of their blocks.
 *
 * An entry of the grid has 16 bits, so a lane looks up a pair of them at once. Their nibbles, with a sign in each, then
 * pick the codes from the type's 16 levels.
 *
 * Codes are unpacked into memory, so that the tiles need no copy for each of these types. Only a single row on AVX-512
 * gains enough from keeping them in registers. */

/* Returns, in the halves of each lane, the indices of the entries in bytes `odd` and `odd` + 2 of a word. */
INLINE uvec index_pair(dm_type type, const char *block, int side, int word, int odd) {
    int high_bits = DM_GRID_FORMATS[type].high_bits, at = 2 * word * high_bits;
    uvec low = word_at(block, side, word) >> 8 * odd & 0x00ff00ff;
    if (!high_bits) return low;
    uvec high = word_at(block, side, dm_index_words(type) + (at >> 4)) >> (at & 15);
    return low | (high << (8 - odd * high_bits) & (dm_grid_entries(type) - 256) * 0x00010001);
}

#ifndef SELECT_BITS
#define SELECT_BITS(mask, set, clear) (((set) & (mask)) | ((clear) & ~(mask)))
#endif

#ifdef SHUFFLE_SHORTS
/* Returns, in byte k of each lane, nibble k of the entry at its low index, and above it that of the other entry.
 *
 * Shuffles pick from four vectors of the grid, and the higher bits of an index then choose among their results, in a
 * binary tree. That is several times as fast as a gather. */
INLINE uvec shuffle_entries(dm_type type, const dm_grid *grid, uvec indices) {
    enum { REACH = 8 * LANES };
    uvec subtrees[5]; /* [height]: a finished subtree that waits for its sibling */
    int parts = dm_grid_entries(type) / REACH;
    UNROLLED for (int part = 0; part < parts; part++) {
        uvec entries = SHUFFLE_SHORTS(grid->dense + part * REACH, indices);
        int height = __builtin_ctz(~part);
        UNROLLED for (int below = 0; below < 4; below++)
            if (below < height) entries = CHOOSE_SHORTS(indices, REACH << below, entries, subtrees[below]);
        subtrees[height] = entries;
    }
    uvec pair = subtrees[__builtin_ctz(parts)], differences = (pair ^ pair >> 12) & 0xf0f0;
    return pair ^ differences ^ differences << 12;
}
#else
/* Looks up both pairs of entries that one side of a word has indices for. Byte k of each result has nibble k of its
 * low entry, and above it that of the other.
 *
 * Scalar loads are as fast as AVX2's gathers at their best, and some processors' gathers are far slower. `volatile`
 * keeps the compiler from assembling vectors of them, which takes more instructions. */
INLINE void load_entries(dm_type type, const dm_grid *grid, const char *block, int side, int word, uvec found[2]) {
    typedef volatile uint32_t __attribute__((may_alias)) scalar;
    scalar *out = (scalar *)found;
    if (DM_GRID_FORMATS[type].high_bits) { /* `found` has the indices */
        UNROLLED for (int lane = 0; lane < 2 * LANES; lane++) {
            uint32_t pair = out[lane];
            out[lane] = grid->spread[0][pair & 0xffff] | grid->spread[1][pair >> 16];
        }
        return;
    }
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint32_t four = ((const scalar *)block)[word * PANEL + side * LANES + lane];
        out[lane] = grid->spread[0][four & 255] | grid->spread[1][four >> 16 & 255];
        out[LANES + lane] = grid->spread[0][four >> 8 & 255] | grid->spread[1][four >> 24];
    }
}
#endif

/* Returns a group's signs. Bits n and n + 4 of each byte belong to the group's nth word of nibbles. */
INLINE uvec signs_at(dm_type type, const char *block, int side, int group) {
    if (type == DM_IQ1_M) {
        uvec high = word_at(block, side, dm_index_words(type) + (group >> 1)) >> (group & 1) * 8;
        uvec signs = (high >> 3 & 1) | (high >> 5 & 4) | (high >> 15 & 16) | (high >> 17 & 64);
        signs |= signs << 1;
        signs |= signs << 8;
        return signs | signs << 16;
    }
    uvec signs = word_at(block, side, dm_first_sign_word(type) + group);
    if (!DM_GRID_FORMATS[type].parity) return signs;
    /* The bit of the scales in each eighth place counts towards the parity too, and so cancels itself. */
    uvec parity = signs ^ signs << 1;
    parity ^= parity << 8;
    parity ^= parity << 16;
    return signs ^ (parity & DM_PARITY_BITS);
}

/* Writes one side of a group's codes. Without SHUFFLE_SHORTS, `found` has the block's entries, as [word][side][odd]. */
INLINE void decode_group(dm_type type, const dm_grid *grid, const char *block, int group, int side, uvec found[][2][2],
                         uvec codes[8][2]) {
    int words = dm_index_words(type) / 8;               /* in a group */
    int quads = DM_GRID_FORMATS[type].entry_values / 4; /* in an entry */
    uvec levels = (uvec)((bytes)repeated(DM_GRID_FORMATS[type].levels) + (int8_t)DM_FORMATS[type].zero);
    uvec signs = signs_at(type, block, side, group);
    UNROLLED for (int pair = 0; pair < 2 * words; pair++) {
        int word = group * words + pair / 2, odd = pair % 2;
#ifdef SHUFFLE_SHORTS
        uvec both = shuffle_entries(type, grid, index_pair(type, block, side, word, odd));
#else
        uvec both = found[word][side][odd];
#endif
        UNROLLED for (int quad = 0; quad < quads; quad++) {
            uvec nibbles = SELECT_BITS(0x88888888, signs << (3 - pair * quads - quad), both >> 2 * quad);
            int low = quads == 2 ? 2 * pair + quad : pair / 2 * 4 + odd;
            codes[low][side] = SHUFFLE_BYTES(levels, bits(nibbles, 0, 4, 0));
            codes[low + 2 * quads][side] = SHUFFLE_BYTES(levels, bits(nibbles, 4, 4, 0));
        }
    }
}

INLINE void unpack_grid_codes(dm_type type, const dm_grid *grid, const char *block, dm_streams first, uvec codes[8][8][2]) {
    prefetcher ahead = new_prefetcher(first, dm_slab_bytes(type, LANES), 16, 16);
#ifndef SHUFFLE_SHORTS
    /* Each stage covers the whole block, since a load that spans several recent stores would have to wait for them. */
    int words = dm_index_words(type) / 8;
    uvec found[16][2][2];
    if (DM_GRID_FORMATS[type].high_bits) ROLLED for (int word = 0; word < 8 * words; word++) EACH_SIDE
        UNROLLED for (int odd = 0; odd < 2; odd++) found[word][side][odd] = index_pair(type, block, side, word, odd);
    ROLLED for (int step = 0; step < 16 * words; step++) {
        if (step % words == 0) fetch_ahead(&ahead);
        load_entries(type, grid, block, step & 1, step >> 1, found[step >> 1][step & 1]);
    }
#endif
    ROLLED for (int step = 0; step < 16; step++) {
        int group = step >> 1, side = step & 1;
#ifdef SHUFFLE_SHORTS
        fetch_ahead(&ahead);
        decode_group(type, grid, block, group, side, NULL, codes[group]);
#else
        decode_group(type, grid, block, group, side, found, codes[group]);
#endif
    }
}

/* Unpacks a slab, and meanwhile prefetches as many bytes from `ahead`. */
static __attribute__((noinline)) TARGET void unpack_grid(const dm_weight *weight, const char *block, dm_streams ahead,
                                                         unpacked_weights *restrict out) {
#define GRID_CASE(name, ...)                                                  \
    case DM_##name:                                                           \
        unpack_scales(DM_##name, block, 0, out);                              \
        unpack_grid_codes(DM_##name, weight->grid, block, ahead, out->codes); \
        break;
    switch (weight->type) {
        DM_GRID_TYPES(GRID_CASE)
        default: break;
    }
}

#ifdef SHUFFLE_SHORTS
/* Multiplies one row by a whole panel. The compiler keeps `unpacked`, which holds one group at a time, in registers. */
INLINE void grid_row(dm_type type, const tile_job *job, vec sums[][2]) {
    const dm_weight *weight = &job->op->weight;
    const int32_t *inputs = tile_inputs(type, job->op, job->first_row);
    prefetcher ahead = new_prefetcher(job->ahead, dm_slab_bytes(type, LANES), BLOCK_GROUPS, BLOCK_GROUPS);
    EACH_SIDE sums[0][side] = splat(0);
    for (int slab = 0; slab < weight->inputs / DM_FORMATS[type].values; slab++) {
        const char *block = slab_at(type, job, slab);
        block_scales scales[2];
        vec totals[1][2] = {{splat(0), splat(0)}};
        EACH_SIDE read_scales(type, block, side, &scales[side]);
        ROLLED for (int group = 0; group < BLOCK_GROUPS; group++, inputs += group_words(type)) {
            unpacked_weights unpacked;
            fetch_ahead(&ahead);
            EACH_SIDE {
                decode_group(type, weight->grid, block, group, side, NULL, unpacked.codes[0]);
                UNROLLED for (int span = 0; span < spans_of(type); span++)
                    unpacked.scales[span][side] = scale_at(type, &scales[side], group * spans_of(type) + span);
            }
            add_group(1, type, UNPACKED, &(weight_view){.unpacked = &unpacked}, 0, inputs, totals);
        }
        EACH_SIDE sums[0][side] = VECTOR_FMA(scales[side].factor, totals[0][side], sums[0][side]);
    }
}
#endif
