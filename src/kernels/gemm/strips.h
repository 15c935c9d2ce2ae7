/* Shares out a matrix product among threads, in strips that are one tile wide. */
#ifndef TW_KERNELS_GEMM_STRIPS_H
#define TW_KERNELS_GEMM_STRIPS_H

#include "kernels/isa/set.h"

/* Up to so many tiles of rows, every strip has them all. */
enum { TW_FEW_TILES = 2 };

/* Some tiles of rows by up to TW_TILE_PANELS panels, for one thread. */
typedef struct tw_strip {
    tw_interval tiles;
    tw_tile_panels panels;
    int thread;
} tw_strip;

/* Some rows of a product's result, by some of its weight's panels. */
typedef struct tw_product_part {
    tw_interval rows, panels;
} tw_product_part;

tw_product_part tw_whole_product(const tw_tensor *out);

typedef struct tw_strips {
    tw_interval panels;
    int64_t rows, depth, panel_bytes;
    void (*multiply)(const void *context, const tw_strip *strip);
    const void *context;
} tw_strips;

/* Covers those panels once. Of the ceil(rows / TW_TILE_ROWS) tiles, each has a tw_share of rows. */
void tw_run_strips(const tw_machine *machine, const tw_strips *strips);

/* Into how many blocks to cut `rows`, so that a block's staged rows stay in the last cache. */
int64_t tw_row_blocks(int64_t rows, int64_t row_bytes);

#endif
