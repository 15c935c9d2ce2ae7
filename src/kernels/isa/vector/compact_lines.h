/* Restores the plain lines of a compact panel, in registers. Within a pair of lines, the weights
 * are in the order of vec_zip_bytes. */
#ifndef TW_KERNELS_ISA_VECTOR_COMPACT_LINES_H
#define TW_KERNELS_ISA_VECTOR_COMPACT_LINES_H

#include "kernels/isa/set_compact.h"
#include "kernels/isa/vector/vector.h"

/* The high bytes of a packet's first or second pair, which is the panel's pair `number`. */
TW_INLINE void load_high_bytes(vec_words *high, const uint8_t *table, const char *packet,
                               int64_t half, int64_t number, tw_patch **patch) {
    UNROLLED
    for (int64_t v = 0; v < LINE_VECTORS; v++)
        high[v] = vec_look_up_bytes(table, vec_load_words(packet + v * VEC_BYTES) >> 4 * half &
                                               0x0f0f0f0f);
    if (__builtin_expect((*patch)->pair != number, true)) return;
    uint8_t bytes[TW_CACHE_LINE];
    UNROLLED
    for (int64_t v = 0; v < LINE_VECTORS; v++)
        vec_store(bytes + v * VEC_BYTES, (vec)high[v]);
    for (; (*patch)->pair == number; ++*patch)
        bytes[(*patch)->place] = (*patch)->high_byte;
    UNROLLED
    for (int64_t v = 0; v < LINE_VECTORS; v++)
        high[v] = vec_load_words(bytes + v * VEC_BYTES);
}

/* A vector of one of the packet's four plain lines, from the high bytes that its pair has there. */
TW_INLINE vec_words restore_words(const char *packet, int line, int64_t vector, vec_words high) {
    const vec low = vec_load(packet + (int64_t)(1 + line / 2) * TW_CACHE_LINE + vector * VEC_BYTES);
    return vec_zip_bytes((vec_words)low, high, line % 2);
}

#endif
