/* Reading compact panels, for the GEMM. */
#include "kernels/gemm/pack.h"

void tw_read_compact(const tw_kernel_set *set, char *lines, tw_compact_cursor *from,
                     int64_t count) {
    if (!from->header->spill_at) {
        set->compaction->expand(lines, from, count);
        return;
    }
    const char *fourth_lines = (const char *)from->header + from->header->spill_at;
    for (const int64_t end = from->done + count; from->done < end; from->done++) {
        memcpy(lines, tw_next_packet(from), TW_PACKET_BYTES);
        memcpy(lines + TW_PACKET_BYTES, fourth_lines + from->done * TW_CACHE_LINE, TW_CACHE_LINE);
        lines += TW_PLAIN_PACKET_BYTES;
    }
}

/* For spilled panels, which are rare: chunks are turned back into plain lines. */
static void multiply_in_chunks(const tw_kernel_set *set, const tw_tile *whole) {
    _Alignas(
        TW_CACHE_LINE) char chunk[TW_MAX_TILE_PANELS][TW_CHUNK_PACKETS * TW_PLAIN_PACKET_BYTES];
    tw_compact_cursor cursors[TW_MAX_TILE_PANELS];
    for (int panel = 0; panel < whole->panels; panel++)
        cursors[panel] = tw_open_in_tile(whole, panel, 2 * whole->lines);
    tw_tile tile = *whole;
    tile.right = chunk[0];
    tile.panel_stride = sizeof chunk[0];
    tile.streams = false;
    for (int64_t line = 0; line < whole->lines; line += tile.lines) {
        tile.lines = tw_min((int64_t)TW_CHUNK_PACKETS * TW_PACKET_LINES, whole->lines - line);
        for (int panel = 0; panel < whole->panels; panel++)
            tw_read_compact(set, chunk[panel], &cursors[panel], tile.lines / TW_PACKET_LINES);
        tile.left = whole->left + 2 * line * tw_float_size(set->bf16->left_dtype);
        tile.resume = line > 0;
        tw_multiply_tiles(set->bf16, &tile);
    }
}

void tw_stream_compact(const tw_kernel_set *set, const tw_tile *tile) {
    for (int panel = 0; panel < tile->panels; panel++) {
        if (tw_open_in_tile(tile, panel, 2 * tile->lines).header->spill_at) {
            multiply_in_chunks(set, tile);
            return;
        }
    }
    set->bf16->multiply_compact(tile);
}
