/* The integer method's macro-tiles as strips, for a set that has a kernel for those. */
#include "kernels/gemm/integer.h"

enum { LONGEST_STEP = TW_CACHE_LINE / 4 }; /* of the first hint */

/* A strip brings in its panels' successors, and each tile the rows of the next. One of few tiles
 * has its rows at hand, and little time, so there both hints go to panels. */
static void set_hints(const tw_gemm_job *job, tw_dot_tile *tile, int64_t next_panel,
                      int64_t tiles) {
    const uintptr_t next =
        (uintptr_t)job->args->packed + (uintptr_t)(next_panel * job->panel_bytes);
    const int64_t lines = tiles * tile->right.lines;
    const int64_t step = tw_ceil_div(TW_STRIP_PANELS * job->panel_bytes, lines);
    if (step <= LONGEST_STEP) {
        const int64_t tile_bytes = TW_STRIP_TILE_ROWS * job->left_stride;
        tile->hints[0] = (tw_hint){next, step};
        tile->hints[1] = (tw_hint){(uintptr_t)tile->left + (uintptr_t)tile_bytes,
                                   tile_bytes / tile->right.lines};
        return;
    }
    const int64_t third = tw_min(tw_ceil_div(step, 3), LONGEST_STEP);
    tile->hints[0] = (tw_hint){next + (uintptr_t)(2 * third * lines), third};
    tile->hints[1] = (tw_hint){next, 2 * third};
}

bool tw_multiply_strips(const tw_gemm_job *job, tw_macro_tile *at, const tw_epilogue *to) {
    const tw_tile_panels panels = at->panels;
    const int64_t tiles = tw_ceil_div(to->rows, TW_STRIP_TILE_ROWS);
    if (!job->integers.strips || !tw_makes_strip(to->rows) || panels.count % TW_STRIP_PANELS != 0 ||
        (panels.first + panels.count) * TW_PANEL_COLUMNS > to->columns)
        return false;
    tw_dot_tile tile = at->dot_tile;
    tile.left = at->left;
    for (int64_t panel = panels.first; panel < panels.first + panels.count;
         panel += TW_STRIP_PANELS) {
        const int64_t column = panel * TW_PANEL_COLUMNS;
        const tw_epilogue own = tw_epilogue_from(to, column);
        set_hints(job, &tile, panel + panels.advance, tiles);
        job->integers.strips->multiply(&tile, &own);
        tile.right.codes += TW_STRIP_PANELS * tile.right.stride;
        tile.scales += TW_STRIP_WIDTH;
    }
    return true;
}
