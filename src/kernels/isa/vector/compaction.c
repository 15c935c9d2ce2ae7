/* Between plain bf16 lines and the packets of compact panels. */
#include "kernels/isa/vector/compact_lines.h"

typedef uint8_t vec_bytes __attribute__((vector_size(VEC_BYTES)));

/* A byte that the table lacks gets some index. */
TW_INLINE vec_words indices_of(vec_words high, const uint8_t *table) {
    const vec_bytes magnitudes = (vec_bytes)high & 0x7f;
    vec_words indices = high >> 4 & 0x08080808;
    UNROLLED
    for (int i = 1; i < TW_HIGH_BYTES / 2; i++)
        indices |= (vec_words)((vec_bytes)(magnitudes == table[i]) & (uint8_t)i);
    return indices;
}

/* Patches the bytes of `high` that `missed` has a bit for. The vector starts at `first`. */
TW_INLINE bool add_patches(tw_compact_cursor *to, tw_patch first, vec_words high, uint64_t missed) {
    for (; missed != 0; missed &= missed - 1) {
        if ((char *)(to->patch + 1) == to->header_end) return false;
        const int byte = __builtin_ctzll(missed);
        *to->patch++ =
            (tw_patch){first.pair, (uint8_t)(first.place + byte), ((vec_bytes)high)[byte]};
    }
    return true;
}

TW_INLINE bool compact_packet(tw_compact_cursor *to, const uint8_t *table, const char *lines) {
    char *packet = tw_next_packet(to);
    vec_words indices[LINE_VECTORS] = {0};
    UNROLLED
    for (int64_t half = 0; half < 2; half++) {
        UNROLLED
        for (int64_t v = 0; v < LINE_VECTORS; v++) {
            const char *plain = lines + 2 * half * TW_CACHE_LINE + v * VEC_BYTES;
            const vec_byte_pairs a = (vec_byte_pairs)vec_load_words(plain);
            const vec_byte_pairs b = (vec_byte_pairs)vec_load_words(plain + TW_CACHE_LINE);
            const vec_words low = vec_unzip_bytes((vec_words)(a & 0xff), (vec_words)(b & 0xff));
            const vec_words high = vec_unzip_bytes((vec_words)(a >> 8), (vec_words)(b >> 8));
            const vec_words found = indices_of(high, table);
            vec_store(packet + (1 + half) * TW_CACHE_LINE + v * VEC_BYTES, (vec)low);
            indices[v] |= found << 4 * half;
            const tw_patch first = {(uint16_t)(2 * to->done + half), (uint8_t)(v * VEC_BYTES), 0};
            if (!add_patches(to, first, high,
                             vec_nonzero_bytes((vec)(vec_look_up_bytes(table, found) ^ high))))
                return false;
        }
    }
    UNROLLED
    for (int64_t v = 0; v < LINE_VECTORS; v++)
        vec_store(packet + v * VEC_BYTES, (vec)indices[v]);
    return true;
}

/* The cursor and the table are copied, since for all the compiler knows a store could change them.
 */
static bool compact(tw_compact_cursor *to, const char *lines, int64_t count) {
    tw_compact_cursor at = *to;
    uint8_t table[TW_HIGH_BYTES];
    memcpy(table, at.header->high_bytes, sizeof table);
    for (; at.done < to->done + count; at.done++, lines += TW_PLAIN_PACKET_BYTES)
        if (!compact_packet(&at, table, lines)) return false;
    *to = at;
    return true;
}

static void expand(char *lines, tw_compact_cursor *from, int64_t count) {
    tw_compact_cursor at = *from;
    uint8_t table[TW_HIGH_BYTES];
    memcpy(table, at.header->high_bytes, sizeof table);
    for (const int64_t end = at.done + count; at.done < end; at.done++) {
        const char *packet = tw_next_packet(&at);
        vec_words high[LINE_VECTORS];
        UNROLLED
        for (int line = 0; line < TW_PACKET_LINES; line++, lines += TW_CACHE_LINE) {
            if (line % 2 == 0)
                load_high_bytes(high, table, packet, line / 2, 2 * at.done + line / 2, &at.patch);
            UNROLLED
            for (int64_t v = 0; v < LINE_VECTORS; v++)
                vec_store(lines + v * VEC_BYTES, (vec)restore_words(packet, line, v, high[v]));
        }
    }
    *from = at;
}

/* One panel at a time would leave a single chain of sums, whose latency holds a core below the
 * speed of its memory. */
static bool has_twins(void) {
    return vec_favours_one_run();
}

const tw_compaction_kernels VEC_EXPORT(compaction) = {compact, expand, has_twins};
