/* The prologue of a product of integers, for kernels that read the left as it is. */
#ifndef TW_KERNELS_ISA_VECTOR_DOT_LEFT_H
#define TW_KERNELS_ISA_VECTOR_DOT_LEFT_H

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/vector/vector.h"

/* Of each word's four signed bytes. */
TW_INLINE vec_words sum_bytes(vec bytes) {
    typedef int16_t vec_signed_pairs __attribute__((vector_size(sizeof(vec))));
    const vec_signed_pairs low = (vec_signed_pairs)((vec_byte_pairs)bytes << 8) >> 8;
    return vec_dot_shorts((vec_words)(low + ((vec_signed_pairs)bytes >> 8)),
                          (vec_words){0} + 0x00010001);
}

static void pack_left(int8_t *row, tw_segment *segments, const int8_t *bytes, int64_t depth,
                      int64_t segment_depth, int bias) {
    for (int64_t first = 0; first < depth; first += segment_depth, segments++) {
        const int64_t end = tw_min(first + segment_depth, depth);
        vec_words sums = {0};
        int64_t k = first;
        for (; k + VEC_BYTES <= end; k += VEC_BYTES) {
            const vec whole = vec_load(bytes + k);
            vec_store(row + k, whole);
            sums += sum_bytes(whole);
        }
        if (k < end) {
            const vec rest = vec_load_bytes(bytes + k, end - k);
            vec_store_bytes(row + k, rest, end - k);
            sums += sum_bytes(rest);
        }
        segments->start = -bias * (int32_t)vec_fold_words(sums);
    }
}

#endif
