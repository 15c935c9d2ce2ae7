#include "rewrite/rewriter.h"

/* Counts */

static tw_count *find_count(const tw_counts *counts, const char *name) {
    for (int i = counts->count - 1; i >= 0; i--)
        if (counts->items[i].name == name || !strcmp(counts->items[i].name, name))
            return &counts->items[i];
    return NULL;
}

void tw_counts_add(tw_arena *arena, tw_counts *counts, const char *name, int count) {
    tw_count *found = find_count(counts, name);
    if (found)
        found->count += count;
    else
        TW_PUSH(arena, *counts, ((tw_count){name, count}));
}

int tw_counts_get(const tw_counts *counts, const char *name) {
    const tw_count *found = find_count(counts, name);
    return found ? found->count : 0;
}

/* Near misses */

/* The forms of one fusion are refused for one reason, which is one miss. */
void tw_rewriter_add_miss(tw_rewriter *rewriter, tw_near_miss miss) {
    if (rewriter->misses.count > 0) {
        const tw_near_miss *last = &rewriter->misses.items[rewriter->misses.count - 1];
        if (last->root == miss.root && strcmp(last->reason, miss.reason) == 0) return;
    }
    miss.reason = tw_arena_strdup(&rewriter->graph->arena, miss.reason);
    if (!miss.source) miss.source = miss.root->source;
    TW_PUSH(&rewriter->graph->arena, rewriter->misses, miss);
}

void tw_rewriter_note_miss(tw_rewriter *rewriter, const char *name, const tw_node *root,
                           const char *reason) {
    tw_rewriter_add_miss(rewriter, (tw_near_miss){.rule = name, .root = root, .reason = reason});
}

/* A user still wants to know of a rule that was refused where a built-in one then took the node. */
static bool is_moot(const tw_near_miss *miss) {
    if (!miss->is_users || !miss->root->removed) return miss->root->removed;
    for (int i = 0; i < miss->root->result_count; i++)
        for (const tw_value *value = &miss->root->results[i]; value; value = value->successor)
            if (value->replaced_by_user) return true;
    return false;
}

/* A traced rule is tried in several passes, and the forms of a fusion all see one flaw. */
static bool is_repetition(const void *item, const void *key) {
    const tw_near_miss *a = item, *b = key;
    if (a->root->provenance.position != b->root->provenance.position) return false;
    if (a->is_users || b->is_users) return strcmp(a->rule, b->rule) == 0;
    return a->root == b->root && (b->matched < b->statements || strcmp(a->reason, b->reason) == 0);
}

void tw_settle_misses(tw_rewriter *rewriter, int first) {
    tw_table seen = {0};
    tw_near_miss *misses = rewriter->misses.items;
    int kept = first;
    for (int i = first; i < rewriter->misses.count; i++) {
        if (is_moot(&misses[i])) continue;
        void **slot = tw_table_slot(&rewriter->graph->arena, &seen,
                                    tw_hash_mix(1, (uint64_t)misses[i].root->provenance.position),
                                    is_repetition, &misses[i]);
        if (*slot) continue;
        misses[kept] = misses[i];
        *slot = &misses[kept++];
    }
    rewriter->misses.count = kept;
}
