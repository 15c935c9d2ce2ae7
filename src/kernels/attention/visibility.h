/* Which keys attention's queries may see, by the mask and the causal flag together.
 *
 * A cache is often much longer than what it holds, and one mask usually serves all heads. So each
 * distinct row of the mask is searched once for its first and last visible key, and nothing outside
 * those is looked at again. Most rows have no gaps, and nothing more needs to be known of them. */
#ifndef TW_KERNELS_ATTENTION_VISIBILITY_H
#define TW_KERNELS_ATTENTION_VISIBILITY_H

#include "kernels/isa/set.h"

typedef struct tw_mask_row {
    tw_interval keys; /* none outside them is visible */
    float hiding;     /* the greatest bias that hides a key */
    bool has_gaps;    /* whether any within them is hidden */
} tw_mask_row;

typedef struct tw_visibility {
    const tw_attention_kernels *kernels;
    const tw_attention_args *args;
    int64_t mask_size;    /* of an element */
    int64_t distinct[3];  /* the mask's rows along B, H and T: 1 where it repeats */
    tw_mask_row *extents; /* for each distinct row */
    int64_t begin, end;   /* no query sees a key outside these; the first starts a block */
} tw_visibility;

/* What one query sees: some of `keys`, and nothing outside them. */
typedef struct tw_sight {
    tw_interval keys;
    char *mask; /* its row, or NULL */
    float hiding;
    bool has_gaps;
} tw_sight;

static inline int64_t tw_key_count(const tw_attention_args *args) {
    return args->pages ? tw_row_width(args->mask) : args->k->shape[2];
}

/* `scratch` has tw_visibility_bytes, and must last as long as the result. */
int64_t tw_visibility_bytes(const tw_attention_args *args);
tw_visibility tw_find_visibility(const tw_machine *machine, const tw_attention_args *args,
                                 void *scratch);

static inline tw_sight tw_sight_of(const tw_visibility *visibility, int64_t batch, int64_t head,
                                   int64_t token) {
    const tw_attention_args *args = visibility->args;
    const int64_t end = args->causal ? token + 1 : INT64_MAX;
    if (!visibility->extents) return (tw_sight){.keys = {0, tw_min(visibility->end, end)}};
    const int64_t *distinct = visibility->distinct, *strides = args->mask->strides;
    if (distinct[0] == 1) batch = 0;
    if (distinct[1] == 1) head = 0;
    if (distinct[2] == 1) token = 0;
    const tw_mask_row *row =
        &visibility->extents[(batch * distinct[1] + head) * distinct[2] + token];
    const int64_t offset = batch * strides[0] + head * strides[1] + token * strides[2];
    return (tw_sight){{row->keys.begin, tw_min(row->keys.end, end)},
                      (char *)args->mask->data + offset * visibility->mask_size,
                      row->hiding,
                      row->has_gaps};
}

uint64_t tw_read_mask(const tw_visibility *visibility, const char *row, float hiding,
                      int64_t first_key, int64_t end);

/* The keys of the block that starts at `first_key` that a query sees. */
static inline uint64_t tw_seen_in_block(const tw_visibility *visibility, const tw_sight *sight,
                                        int64_t first_key) {
    const int64_t begin = tw_max(sight->keys.begin - first_key, 0);
    const int64_t end = tw_min(sight->keys.end - first_key, TW_KEY_BLOCK);
    if (begin >= end) return 0;
    if (sight->has_gaps)
        return tw_read_mask(visibility, sight->mask, sight->hiding, first_key, sight->keys.end);
    return UINT64_MAX >> (TW_KEY_BLOCK - (end - begin)) << begin;
}

#endif
