/* Moves of part of a vector, for a simd.h whose processor has no masked moves of bytes. It includes
 * this after it has defined vec. */
#ifndef TW_KERNELS_ISA_PARTIAL_MOVES_H
#define TW_KERNELS_ISA_PARTIAL_MOVES_H

static inline vec vec_load_bytes(const void *data, int64_t bytes) {
    vec value = {0};
    memcpy(&value, data, (size_t)bytes);
    return value;
}

static inline void vec_store_bytes(void *data, vec value, int64_t bytes) {
    memcpy(data, &value, (size_t)bytes);
}

#endif
