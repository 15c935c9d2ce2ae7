/* bf16 panels in 12 bits a weight, without loss, and what a kernel set supplies for them.
 *
 * A weight's high byte, its sign and seven bits of its exponent, takes few values within a panel.
 * So a panel has a table of 16, and each weight an index into it and its own low byte. The few
 * weights whose high byte is not in the table are listed as patches.
 *
 * A panel is a header and then packets, each of three cache lines that stand for four plain ones: a
 * line of indices, and a line of low bytes for each pair of plain lines. The first pair's indices
 * are in the low nibbles. The order of the weights within a pair is the set's own.
 *
 * A panel that would need too many patches is spilled: its packets hold three plain lines each, and
 * the fourth lines lie elsewhere.
 *
 * A set may interleave each even panel with the next, as *twins*: both headers, and then a packet
 * of each in turn. One run of memory then feeds two chains of sums. */
#ifndef TW_KERNELS_ISA_SET_COMPACT_H
#define TW_KERNELS_ISA_SET_COMPACT_H

#include "kernels/isa/set.h"

enum {
    TW_PACKET_LINES = 4,
    TW_PACKET_DEPTH = 2 * TW_PACKET_LINES,
    TW_PACKET_WEIGHTS = TW_PACKET_DEPTH * TW_PANEL_COLUMNS,
    TW_PLAIN_PACKET_BYTES = TW_PACKET_LINES * TW_CACHE_LINE,
    TW_PACKET_BYTES = TW_PLAIN_PACKET_BYTES * 3 / 4,
    TW_HIGH_BYTES = 16,
    TW_TWINS = 2,
    TW_WEIGHTS_PER_PATCH = 512, /* a header has room for at least one patch in so many */
};

typedef struct tw_patch {
    uint16_t pair; /* of plain lines, from the panel's start */
    uint8_t place; /* of the weight's low byte in its line */
    uint8_t high_byte;
} tw_patch;

enum { TW_NO_PAIR = UINT16_MAX };

typedef struct tw_compact_header {
    uint8_t high_bytes[TW_HIGH_BYTES]; /* eight without a sign, and then the same with one */
    int64_t spill_at;   /* from the header to the fourth lines; 0 unless the panel is spilled */
    tw_patch patches[]; /* in order, up to one of TW_NO_PAIR */
} tw_compact_header;

static inline int64_t tw_compact_header_bytes(int64_t depth) {
    const int64_t patches = depth * TW_PANEL_COLUMNS / TW_WEIGHTS_PER_PATCH + 1;
    return tw_round_up((int64_t)(sizeof(tw_compact_header) + patches * sizeof(tw_patch)),
                       TW_CACHE_LINE);
}

static inline int64_t tw_compact_panel_bytes(int64_t depth) {
    return tw_compact_header_bytes(depth) + depth / TW_PACKET_DEPTH * TW_PACKET_BYTES;
}

/* How many panels share a run of memory. */
static inline int64_t tw_interleaved(bool has_twins) {
    return has_twins ? TW_TWINS : 1;
}

/* A place in a panel, which is written or read from its start to its end. */
typedef struct tw_compact_cursor {
    tw_compact_header *header;
    const char *header_end;
    char *packets;
    int64_t packet_stride;
    tw_patch *patch; /* the next one */
    int64_t done;    /* packets */
} tw_compact_cursor;

/* For one of the panels that start at `first`, `stride` apart. Twins must be adjacent. */
static inline tw_compact_cursor tw_open_compact(const char *first, int64_t stride, int64_t panel,
                                                int64_t depth, bool has_twins) {
    const int64_t ways = tw_interleaved(has_twins), way = has_twins ? panel % TW_TWINS : 0;
    const int64_t header_bytes = tw_compact_header_bytes(depth);
    char *const start = (char *)first + (panel - way) * stride;
    tw_compact_header *header = (tw_compact_header *)(start + way * header_bytes);
    return (tw_compact_cursor){header, (char *)header + header_bytes,
                               start + ways * header_bytes + way * TW_PACKET_BYTES,
                               ways * TW_PACKET_BYTES, .patch = header->patches};
}

static inline tw_compact_cursor tw_open_in_tile(const tw_tile *tile, int64_t panel, int64_t depth) {
    return tw_open_compact(tile->right, tile->panel_stride, panel, depth, tile->has_twins);
}

static inline char *tw_next_packet(const tw_compact_cursor *at) {
    return at->packets + at->done * at->packet_stride;
}

/* The first two move the cursor past `count` packets of a panel that is not spilled. */
typedef struct tw_compaction_kernels {
    /* Returns false if the patches would leave the header no room for the mark of their end. */
    bool (*compact)(tw_compact_cursor *to, const char *lines, int64_t count);
    void (*expand)(char *lines, tw_compact_cursor *from, int64_t count);
    bool (*has_twins)(void);
} tw_compaction_kernels;

#endif
