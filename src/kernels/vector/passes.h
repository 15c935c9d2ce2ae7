/* What all register tiles share. A tile is multiplied in passes, each over all of its rows and as
 * many of its panels as the registers hold. */
#ifndef TW_KERNELS_VECTOR_PASSES_H
#define TW_KERNELS_VECTOR_PASSES_H

#include "kernels/vector/vector.h"

enum {
    TILE_VECTORS = TW_TILE_COLUMNS / VEC_LANES,
    /* In flight, over all the panels that are read side by side. Zen 3 is slower with more. */
    STREAM_AHEAD_LINES = VEC_BYTES == 32 ? 32 : 64,
};

/* How many panels a pass takes, if each vector of columns needs `registers` and `spare` more are
 * needed besides. */
TW_INLINE int fitting_panels(int registers, int spare) {
    int fitting = (VEC_REGISTERS - spare) / (registers * LINE_VECTORS);
    return fitting >= TW_TILE_PANELS ? TW_TILE_PANELS : fitting >= 2 ? 2 : 1;
}

typedef struct pass_hints {
    uintptr_t addresses[2], steps[2];
} pass_hints;

/* Each of a tile's passes takes its share of the hints. */
TW_INLINE pass_hints share_hints(const tw_hint *hints, int64_t lines, int panels, int first_panel) {
    pass_hints share;
    UNROLLED
    for (int i = 0; i < 2; i++) {
        uintptr_t step = (uintptr_t)hints[i].step;
        share.steps[i] = step / (uintptr_t)(TW_TILE_PANELS / panels);
        share.addresses[i] =
            hints[i].address + step * (uintptr_t)(lines * first_panel) / TW_TILE_PANELS;
        /* Prefetching an address that is not mapped would walk the page tables each time. */
        if (step == 0) share.addresses[i] = (uintptr_t)hints;
    }
    return share;
}

/* Once for each line. */
TW_INLINE void follow_hints(pass_hints *hints) {
    UNROLLED
    for (int i = 0; i < 2; i++) {
        prefetch(hints->addresses[i]);
        hints->addresses[i] += hints->steps[i];
    }
}

#endif
