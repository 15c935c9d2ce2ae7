/* Packs bf16 weights into compact panels. A poor table costs patches, and loses nothing. */
#include <stdatomic.h>

#include "kernels/gemm/pack.h"
#include "kernels/walk.h"

enum {
    LEAST_DEPTH = 128, /* below it, the headers cost much of the gain */
    MOST_DEPTH = TW_NO_PAIR * TW_PACKET_DEPTH / 2,
    CHUNK_DEPTH = 128,
    MAGNITUDES = 128, /* the high bytes without a sign */
    KEPT_MAGNITUDES = TW_HIGH_BYTES / 2,
    SAMPLED_DEPTHS = 64,
    PACK_WORK = 4,
};

bool tw_can_compact(const tw_machine *machine, tw_dtype dtype, int64_t k) {
    return machine->set->compaction && dtype == TW_BF16 && k % TW_PACKET_DEPTH == 0 &&
           k >= LEAST_DEPTH && k <= MOST_DEPTH;
}

/* An odd last panel leaves room for a twin, which is never read. */
size_t tw_compact_size(const tw_machine *machine, int64_t n, int64_t k) {
    const int64_t ways = tw_interleaved(machine->set->compaction->has_twins());
    return (size_t)(tw_round_up(tw_ceil_div(n, TW_PANEL_COLUMNS), ways) *
                    tw_compact_panel_bytes(k));
}

size_t tw_largest_spill(int64_t n, int64_t k) {
    return (size_t)(tw_ceil_div(n, TW_PANEL_COLUMNS) * (k / TW_PACKET_DEPTH) * TW_CACHE_LINE);
}

typedef struct pack_job {
    const tw_kernel_set *set;
    char *packed, *spill;
    tw_weight_source weight;
    _Atomic int64_t spilled_bytes;
} pack_job;

/* Choosing a table */

static void count_magnitudes(uint32_t *counts, const tw_panel_source *source, int64_t depth,
                             int64_t step) {
    for (int64_t k = 0; k < depth; k += step) {
        for (int column = 0; column < TW_PANEL_COLUMNS; column++) {
            uint16_t weight;
            memcpy(&weight, source->columns[column] + k * source->steps[column], sizeof weight);
            counts[(weight >> 8) % MAGNITUDES]++;
        }
    }
}

/* A sample misses the rare magnitudes. The likeliest of them are the one above the greatest that it
 * has, and then those below. */
static void rank_unseen(uint32_t *counts) {
    int greatest = 0;
    for (int magnitude = 0; magnitude < MAGNITUDES; magnitude++) {
        if (counts[magnitude] > 0) greatest = magnitude;
        counts[magnitude] *= MAGNITUDES + 1;
    }
    for (int magnitude = 0; magnitude <= greatest + 1 && magnitude < MAGNITUDES; magnitude++)
        counts[magnitude] += (uint32_t)magnitude;
}

/* The commonest magnitudes at every `step`th k, and then the same with a sign. */
static void choose_table(uint8_t *high_bytes, const tw_panel_source *source, int64_t depth,
                         int64_t step) {
    uint32_t counts[MAGNITUDES] = {0};
    count_magnitudes(counts, source, depth, step);
    rank_unseen(counts);
    for (int i = 0; i < KEPT_MAGNITUDES; i++) {
        uint32_t most = 0;
        for (int magnitude = 0; magnitude < MAGNITUDES; magnitude++)
            most = counts[magnitude] > most ? counts[magnitude] : most;
        int commonest = 0;
        while (counts[commonest] != most)
            commonest++;
        counts[commonest] = 0;
        high_bytes[i] = (uint8_t)commonest;
        high_bytes[KEPT_MAGNITUDES + i] = (uint8_t)(MAGNITUDES + commonest);
    }
}

/* Packing a panel */

/* With the table of every `step`th k. Returns false if that needs too many patches. */
static bool try_compacting(const pack_job *job, tw_compact_cursor cursor,
                           const tw_panel_source *source, int64_t step) {
    _Alignas(TW_CACHE_LINE) char lines[CHUNK_DEPTH / 2 * TW_CACHE_LINE];
    const int64_t depth = job->weight.depth;
    choose_table(cursor.header->high_bytes, source, depth, step);
    for (int64_t k = 0; k < depth; k += CHUNK_DEPTH) {
        const tw_interval depths = {k, tw_min(k + CHUNK_DEPTH, depth)};
        tw_pack_lines(job->set, lines, TW_BF16, source, depths);
        if (!job->set->compaction->compact(&cursor, lines, tw_length(depths) / TW_PACKET_DEPTH))
            return false;
    }
    cursor.header->spill_at = 0;
    *cursor.patch = (tw_patch){.pair = TW_NO_PAIR};
    return true;
}

static void spill_panel(pack_job *job, tw_compact_cursor to, const tw_panel_source *source) {
    const int64_t count = job->weight.depth / TW_PACKET_DEPTH;
    char *fourth_lines = job->spill + atomic_fetch_add(&job->spilled_bytes, count * TW_CACHE_LINE);
    to.header->spill_at = fourth_lines - (char *)to.header;
    for (; to.done < count; to.done++) {
        char plain[TW_PLAIN_PACKET_BYTES];
        tw_pack_lines(job->set, plain, TW_BF16, source,
                      (tw_interval){to.done * TW_PACKET_DEPTH, (to.done + 1) * TW_PACKET_DEPTH});
        memcpy(tw_next_packet(&to), plain, TW_PACKET_BYTES);
        memcpy(fourth_lines + to.done * TW_CACHE_LINE, plain + TW_PACKET_BYTES, TW_CACHE_LINE);
    }
}

static void pack_task(void *argument, tw_interval panels) {
    pack_job *job = argument;
    const int64_t depth = job->weight.depth;
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        const tw_compact_cursor start =
            tw_open_compact(job->packed, tw_compact_panel_bytes(depth), panel, depth,
                            job->set->compaction->has_twins());
        tw_panel_source source;
        tw_locate_panel(&job->weight, panel, &source);
        if (!try_compacting(job, start, &source, depth / SAMPLED_DEPTHS) &&
            !try_compacting(job, start, &source, 1))
            spill_panel(job, start, &source);
    }
}

size_t tw_pack_compact(const tw_machine *machine, void *packed, void *spill,
                       const tw_tensor *pieces, int count) {
    pack_job job = {.set = machine->set,
                    .packed = packed,
                    .spill = spill,
                    .weight = tw_weight_source_of(pieces, count)};
    const int64_t work = PACK_WORK * job.weight.columns * job.weight.depth;
    tw_parallel_for(machine, job.weight.panels, work, pack_task, &job);
    return (size_t)job.spilled_bytes;
}
