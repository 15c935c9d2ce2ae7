/* Small helpers that the drivers and the kernel sets share. */
#ifndef TW_KERNELS_SUPPORT_H
#define TW_KERNELS_SUPPORT_H

#include <stddef.h>
#include <stdint.h>

#include "base/dtype.h"
#include "base/interval.h"

/* For a function whose constant arguments must shape the code at each call. */
#ifdef TW_KEEP_LOOPS
#define TW_INLINE static inline
#else
#define TW_INLINE static inline __attribute__((always_inline))
#endif

/* Calls the TW_INLINE function `loop` with a float dtype as a constant first argument. */
#define WITH_DTYPE(dtype, loop, ...)                                                               \
    ((dtype) == TW_F16    ? loop(TW_F16, __VA_ARGS__)                                              \
     : (dtype) == TW_BF16 ? loop(TW_BF16, __VA_ARGS__)                                             \
                          : loop(TW_F32, __VA_ARGS__))

enum { TW_CACHE_LINE = 64 };

/* Into the second-level cache, which can have more misses outstanding than the first. */
TW_INLINE void tw_prefetch(uintptr_t address) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): as a pointer, it could be out of bounds */
    __builtin_prefetch((const void *)address, 0, 2);
}

TW_INLINE void tw_prefetch_nearest(uintptr_t address) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): as above */
    __builtin_prefetch((const void *)address, 0, 3);
}

/* For a line that is read once, and should then be the first to leave. */
TW_INLINE void tw_prefetch_once(uintptr_t address) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): as above */
    __builtin_prefetch((const void *)address, 0, 0);
}

/* One of `parts` consecutive intervals that cover `count` items and differ by at most one. */
static inline tw_interval tw_share(int64_t count, int64_t parts, int64_t part) {
    return (tw_interval){count * part / parts, count * (part + 1) / parts};
}

static inline int64_t tw_float_size(tw_dtype dtype) {
    return dtype == TW_F32 ? 4 : 2;
}

/* Adjacent floats of one dtype. */
typedef struct tw_span {
    void *data;
    tw_dtype dtype;
} tw_span;

/* What is left of `span` from element `index` on. */
static inline tw_span tw_span_at(tw_span span, int64_t index) {
    return (tw_span){(char *)span.data + index * tw_float_size(span.dtype), span.dtype};
}

/* The same for a span that may be absent, and then stays so. */
static inline tw_span tw_span_skip(tw_span span, int64_t count) {
    return span.data ? tw_span_at(span, count) : span;
}

/* The span of an optional tensor's first row. */
static inline tw_span tw_span_of(const tw_tensor *tensor) {
    return tensor ? (tw_span){tensor->data, tensor->dtype} : (tw_span){NULL, TW_F32};
}

static inline int64_t tw_row_width(const tw_tensor *tensor) {
    return tensor->shape[tensor->rank - 1];
}

/* Claims `bytes` at the end of a scratch layout of `*size` bytes, and returns their offset. */
static inline int64_t tw_reserve(int64_t *size, int64_t bytes) {
    int64_t offset = *size;
    *size += tw_round_up(bytes, TW_CACHE_LINE);
    return offset;
}

#endif
