/* What all register tiles share. A tile is multiplied in passes, each over all of its rows and as
 * many of its panels as the registers hold. */
#ifndef TW_KERNELS_ISA_VECTOR_PASSES_H
#define TW_KERNELS_ISA_VECTOR_PASSES_H

#include "kernels/isa/vector/vector.h"

enum { TILE_PANELS = TW_MAX_TILE_PANELS, TILE_VECTORS = TILE_PANELS * LINE_VECTORS };
#define TILE_SHAPE {TILE_ROWS, TILE_PANELS}

/* How many panels a pass takes, if each vector of columns needs `registers` and `spare` more are
 * needed besides. */
TW_INLINE int fitting_panels(int registers, int spare) {
    int fitting = (VEC_REGISTERS - spare) / (registers * LINE_VECTORS);
    return fitting >= TILE_PANELS ? TILE_PANELS : fitting >= 2 ? 2 : 1;
}

/* What to prefetch, from a panel's start, when `offset` is read in `panels` side by side. */
TW_INLINE int64_t stream_ahead(int panels, int64_t offset) {
    return offset + vec_lines_in_flight() * (TW_CACHE_LINE / panels);
}

TW_INLINE void prefetch_stream(uintptr_t address) {
    if (vec_favours_one_run())
        tw_prefetch_nearest(address);
    else
        tw_prefetch(address);
}

/* A single run of weights can pass without pushing the small operators' code and data out of the
 * second cache. Several runs come more slowly that way. */
TW_INLINE void prefetch_weights(int panels, uintptr_t address) {
    if (panels == 1 && vec_favours_one_run())
        tw_prefetch_once(address);
    else
        prefetch_stream(address);
}

/* Whether each pass of a tile that streams takes a single panel. */
TW_INLINE bool takes_one_run(int64_t rows) {
    return rows <= 2 && vec_favours_one_run();
}

typedef struct pass_hints {
    uintptr_t addresses[2], steps[2];
} pass_hints;

/* Each of a tile's passes takes its share of the hints. */
TW_INLINE pass_hints share_hints(const tw_hint *hints, int64_t lines, int first_panel) {
    pass_hints share;
    UNROLLED
    for (int i = 0; i < 2; i++) {
        share.steps[i] = (uintptr_t)hints[i].step;
        share.addresses[i] =
            hints[i].address + share.steps[i] * (uintptr_t)(lines * first_panel) / TILE_PANELS;
        /* Prefetching an address that is not mapped would walk the page tables each time. */
        static const char MAPPED;
        if (hints[i].step == 0) share.addresses[i] = (uintptr_t)&MAPPED;
    }
    return share;
}

/* For the line at `offset`. A pass of few panels skips lines and keeps the step, since a prefetch
 * that repeats another is not free. */
TW_INLINE void follow_hints(pass_hints *hints, int panels, int64_t offset) {
    if (offset % ((int64_t)TILE_PANELS / panels * TW_CACHE_LINE) != 0) return;
    UNROLLED
    for (int i = 0; i < 2; i++) {
        tw_prefetch(hints->addresses[i]);
        hints->addresses[i] += hints->steps[i];
    }
}

/* A strip's epilogue, for a part of one row. `out` and the optional `bias` start at their columns.
 */
TW_INLINE void store_two_vectors(tw_span out, const void *bias, vec first, vec second) {
    const int64_t width = 2L * VEC_LANES;
    if (bias) {
        first += span_load((tw_span){(void *)bias, out.dtype}, 0, width);
        second += span_load((tw_span){(void *)bias, out.dtype}, VEC_LANES, width);
    }
    if (out.dtype == TW_BF16) {
        vec_store(out.data, vec_to_bf16(first, second));
    } else {
        span_store(out, 0, width, first);
        span_store(out, VEC_LANES, width, second);
    }
}

#endif
