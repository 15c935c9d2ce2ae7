/* Finds the extent of each row of an attention mask, and the visible keys within a block. */
#include "kernels/attention/visibility.h"

#include <math.h>

#include "base/paging.h"
#include "kernels/walk.h"

_Static_assert(TW_KEY_BLOCK == 64, "the keys of a block are the bits of a uint64_t");
_Static_assert((long)TW_KEY_BLOCK == TW_PAGE_TOKENS, "a block of keys is a page");

static int64_t distinct_rows(const tw_tensor *mask, int axis) {
    return mask->strides[axis] == 0 ? 1 : mask->shape[axis];
}

int64_t tw_visibility_bytes(const tw_attention_args *args) {
    const tw_tensor *mask = args->mask;
    if (!mask) return 0;
    return distinct_rows(mask, 0) * distinct_rows(mask, 1) * distinct_rows(mask, 2) *
           (int64_t)sizeof(tw_mask_row);
}

uint64_t tw_read_mask(const tw_visibility *visibility, const char *row, float hiding,
                      int64_t first_key, int64_t end) {
    return visibility->kernels->seen_keys(row + first_key * visibility->mask_size,
                                          visibility->args->mask->dtype, hiding,
                                          tw_min(TW_KEY_BLOCK, end - first_key));
}

static tw_mask_row search_row(const tw_visibility *visibility, const char *mask, float hiding) {
    int64_t keys = tw_row_width(visibility->args->mask);
    tw_interval extent = {0, 0};
    int64_t count = 0;
    for (int64_t key = 0; key < keys; key += TW_KEY_BLOCK) {
        const uint64_t seen = tw_read_mask(visibility, mask, hiding, key, keys);
        if (!seen) continue;
        if (count == 0) extent.begin = key + __builtin_ctzll(seen);
        extent.end = key + tw_seen_end(seen);
        count += seen == UINT64_MAX ? TW_KEY_BLOCK : __builtin_popcountll(seen);
    }
    return (tw_mask_row){extent, hiding, count < tw_length(extent)};
}

/* Many models mask with the lowest finite float. Beside any greater bias, such a key gets no
 * weight, but a row that has no other weighs them all. With `causal`, the row does not show which
 * it is. */
static void find_extent(void *context, char *const *rows) {
    const tw_visibility *visibility = context;
    const tw_attention_args *args = visibility->args;
    tw_mask_row found = {0};
    if (args->mask->dtype != TW_BOOL && !args->causal)
        found = search_row(visibility, rows[0], -0x1p127F);
    if (found.keys.end == 0) found = search_row(visibility, rows[0], -INFINITY);
    *(tw_mask_row *)rows[1] = found;
}

static void find_extents(const tw_machine *machine, tw_visibility *visibility) {
    tw_tensor mask = *visibility->args->mask;
    int64_t shape[4] = {[3] = sizeof(tw_mask_row)};
    for (int axis = 0; axis < 3; axis++)
        visibility->distinct[axis] = shape[axis] = mask.shape[axis] = distinct_rows(&mask, axis);
    tw_tensor extents = tw_tensor_dense(visibility->extents, TW_U8, 4, shape);
    tw_walk walk = {.tensors = {&mask, &extents},
                    .count = 2,
                    .work = tw_row_width(&mask) / 2,
                    .context = visibility};
    tw_walk_rows(machine, &walk, find_extent);

    visibility->begin = visibility->end;
    visibility->end = 0;
    for (int64_t row = 0, rows = tw_position_count(&mask, 3); row < rows; row++) {
        const tw_interval keys = visibility->extents[row].keys;
        if (keys.end > 0) visibility->begin = tw_min(visibility->begin, keys.begin);
        visibility->end = tw_max(visibility->end, keys.end);
    }
    visibility->begin -= visibility->begin % TW_KEY_BLOCK;
}

tw_visibility tw_find_visibility(const tw_machine *machine, const tw_attention_args *args,
                                 void *scratch) {
    tw_visibility visibility = {
        .kernels = machine->set->attention, .args = args, .end = tw_key_count(args)};
    if (args->mask && visibility.end > 0) {
        visibility.mask_size = (int64_t)tw_dtype_size(args->mask->dtype);
        visibility.extents = scratch;
        find_extents(machine, &visibility);
    }
    if (args->causal) visibility.end = tw_min(visibility.end, args->q->shape[2]);
    return visibility;
}
