/* One step's work, as the scheduler hands it to the model, on this rank and on the others. */
#ifndef TW_GENERATE_BATCH_H
#define TW_GENERATE_BATCH_H

#include "base/error.h"
#include "base/interval.h"
#include "base/paging.h"
#include "tensorweld/generator.h"

enum { TW_MAX_PAGE_GROUPS = 4, TW_MOST_GROUP_PAGES = 1 << 18 };

/* One more group is for recurrent states. Its page is all the states of one sequence. */
enum { TW_STATE_GROUP = TW_MAX_PAGE_GROUPS, TW_PAGE_STORES };

/* The layers that have one window share their pages' numbers. */
typedef struct tw_page_group {
    int64_t window;    /* how many tokens a query sees, itself included; 0 for all */
    size_t page_bytes; /* over all those layers */
} tw_page_group;

typedef struct tw_cache_layout {
    int group_count; /* without that of the states */
    tw_page_group groups[TW_PAGE_STORES];
} tw_cache_layout;

static inline bool tw_keeps_states(const tw_cache_layout *layout) {
    return layout->groups[TW_STATE_GROUP].page_bytes > 0;
}

static inline int64_t tw_group_capacity(const tw_page_group *group, size_t budget) {
    if (group->page_bytes == 0) return 0;
    return (int64_t)(budget / group->page_bytes < TW_MOST_GROUP_PAGES ? budget / group->page_bytes
                                                                      : TW_MOST_GROUP_PAGES);
}

static inline int64_t tw_pages_for(int64_t tokens) {
    return tw_ceil_div(tokens, TW_PAGE_TOKENS);
}

/* Copies a page. With TW_NO_PAGE for `to`, it gives the page's memory back to the system. */
enum { TW_NO_PAGE = -1 };
typedef struct tw_page_move {
    int64_t group, from, to;
} tw_page_move;

/* A sequence's part: `count` tokens after the `past`, of which the last `wanted` need logits. */
typedef struct tw_batch_entry {
    int64_t request, past, count, wanted;
    const int64_t *tokens; /* from the sequence's start; TW_NO_TOKEN pads */
    const int64_t *pages;  /* [tw_pages_for(past + count), groups] */
    int64_t state; /* the page of its recurrent states, which start from zero without a past */
    struct tw_source *source; /* of an encoder-decoder; no message has it */
} tw_batch_entry;

typedef struct tw_batch {
    tw_page_move *moves; /* come first, in order */
    tw_batch_entry *entries;
    int64_t move_count, entry_count;
} tw_batch;

static inline int64_t tw_wanted_rows(const tw_batch *batch) {
    int64_t rows = 0;
    for (int64_t i = 0; i < batch->entry_count; i++)
        rows += batch->entries[i].wanted;
    return rows;
}

/* A batch as numbers, for the caller to free(). NULL on failure. */
int64_t *tw_batch_encode(const tw_batch *batch, int groups, int64_t *count, tw_error *error);

/* The batch points into the message. The caller frees its `entries`, after a failure too. */
bool tw_batch_decode(const int64_t *message, int64_t count, int groups, tw_batch *batch,
                     tw_error *error);

#endif
