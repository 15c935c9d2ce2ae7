#include "kernels/gemm/compact.h"

void tw_read_compact(const tw_kernel_set *set, char *lines, tw_compact_cursor *from,
                     int64_t count) {
    if (!from->header->spill_at) {
        set->compaction->expand(lines, from, count);
        return;
    }
    const char *fourth_lines = (const char *)from->header + from->header->spill_at;
    for (const int64_t end = from->done + count; from->done < end; from->done++) {
        memcpy(lines, from->blocks + from->done * TW_BLOCK_BYTES, TW_BLOCK_BYTES);
        memcpy(lines + TW_BLOCK_BYTES, fourth_lines + from->done * TW_CACHE_LINE, TW_CACHE_LINE);
        lines += TW_PLAIN_BLOCK_BYTES;
    }
}

/* For spilled panels, which are rare: chunks are turned back into plain lines. */
static void multiply_in_chunks(const tw_kernel_set *set, const tw_tile *whole) {
    _Alignas(TW_CACHE_LINE) char chunk[TW_TILE_PANELS][TW_CHUNK_BLOCKS * TW_PLAIN_BLOCK_BYTES];
    tw_compact_cursor cursors[TW_TILE_PANELS];
    for (int panel = 0; panel < whole->panels; panel++)
        cursors[panel] =
            tw_open_compact(whole->right + panel * whole->panel_stride, 2 * whole->lines);
    tw_tile tile = *whole;
    tile.right = chunk[0];
    tile.panel_stride = sizeof chunk[0];
    tile.streams = false;
    for (int64_t line = 0; line < whole->lines; line += tile.lines) {
        tile.lines = tw_min((int64_t)TW_CHUNK_BLOCKS * TW_BLOCK_LINES, whole->lines - line);
        for (int panel = 0; panel < whole->panels; panel++)
            tw_read_compact(set, chunk[panel], &cursors[panel], tile.lines / TW_BLOCK_LINES);
        const char *left = whole->left + 2 * line * tw_float_size(set->bf16->left_dtype);
        tile.resume = line > 0;
        for (int row = 0; row < whole->rows; row += tile.rows) {
            tile.rows = (int)tw_min(TW_TILE_ROWS, whole->rows - row);
            tile.left = left + row * tile.left_stride;
            tile.sums = whole->sums + row * tile.sums_stride;
            set->bf16->multiply(&tile);
        }
    }
}

void tw_stream_compact(const tw_kernel_set *set, const tw_tile *tile) {
    for (int panel = 0; panel < tile->panels; panel++) {
        if (((const tw_compact_header *)(tile->right + panel * tile->panel_stride))->spill_at) {
            multiply_in_chunks(set, tile);
            return;
        }
    }
    set->bf16->multiply_compact(tile);
}
