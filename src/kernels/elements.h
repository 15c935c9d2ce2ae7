/* Loops over evenly spaced elements, for moving them and for taking them to and from 64-bit
 * integers. Each picks its typed loop once, outside the elements. Steps are in bytes. */
#ifndef TW_KERNELS_ELEMENTS_H
#define TW_KERNELS_ELEMENTS_H

#include "kernels/support.h"

/* How many elements a driver holds on its stack at a time. */
enum { TW_CHUNK = 256 };

/* Calls the TW_INLINE function `loop` with an element's size as a constant first argument. */
#define TW_WITH_ELEMENT_SIZE(size, loop, ...)                                                      \
    switch (size) {                                                                                \
    case 1: loop(1, __VA_ARGS__); break;                                                           \
    case 2: loop(2, __VA_ARGS__); break;                                                           \
    case 4: loop(4, __VA_ARGS__); break;                                                           \
    case 8: loop(8, __VA_ARGS__); break;                                                           \
    default: loop(16, __VA_ARGS__); break;                                                         \
    }

void tw_move_elements(void *out, int64_t out_step, const void *in, int64_t in_step, int64_t size,
                      int64_t count);

/* These take integers and booleans, and convert as tw_load_integer and tw_store_integer do. */
void tw_load_integers(int64_t *out, const void *in, int64_t in_step, tw_dtype dtype, int64_t count);
void tw_store_integers(void *out, int64_t out_step, tw_dtype dtype, const int64_t *in,
                       int64_t count);

#endif
