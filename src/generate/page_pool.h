/* Who has which page of the KV cache. It only keeps the books: paged_runner.c has the memory.
 *
 * Pages that hold finished tokens are in a tree of prefixes, where later sequences find them. One
 * that no sequence uses is idle, and the one idle for longest is taken when room is short.
 *
 * A recurrent state is of one length only. So a model that has one can go on from a prefix only
 * where the tree also has a *snapshot*: a copy of the state at the end of a page. */
#ifndef TW_GENERATE_PAGE_POOL_H
#define TW_GENERATE_PAGE_POOL_H

#include "generate/batch.h"
#include "generate/prefix_tree.h"

enum { TW_MAX_PAGE_MOVES = 4096 };

typedef struct tw_page {
    tw_prefix *prefix; /* that it holds, if it is in the tree */
    int users, group;
    struct tw_page *older, *newer; /* among the idle; the first also links the free */
} tw_page;

typedef struct tw_page_pool {
    tw_cache_layout layout;
    struct tw_page_store {
        tw_page *pages;
        int64_t capacity, touched;
        int64_t used;
        tw_page *warm, *cold; /* free pages, with memory and without */
    } stores[TW_PAGE_STORES];
    size_t budget, idle_limit; /* the second may be 0, as in tw_generator_settings */
    size_t used_bytes, idle_bytes, held_bytes, peak_bytes;
    bool shares;
    tw_page *oldest, *newest;
    tw_prefix root;

    /* What must happen to the memory before the next step. */
    tw_page_move moves[TW_MAX_PAGE_MOVES];
    int64_t move_count;
} tw_page_pool;

/* A sequence's pages. The owner sets `numbers`, with room for its longest length. */
typedef struct tw_page_table {
    int64_t *numbers; /* [blocks, groups]; TW_NO_PAGE for what a window has left behind */
    int64_t blocks;
    tw_prefix *prefix; /* that ends its first `shared_blocks`; NULL if it shares nothing */
    int64_t shared_blocks;

    tw_page *state;  /* NULL without recurrent states */
    int64_t fork;    /* the length at which it leaves the prefixes that the pool had */
    int64_t passing; /* the blocks before its latest snapshot, if the next may replace that */
} tw_page_table;

/* The pool starts with its layout, its limits and `shares` set, and is otherwise zero. */
bool tw_page_pool_open(tw_page_pool *pool, tw_error *error);
void tw_page_pool_close(tw_page_pool *pool); /* all tables must have been released */

/* The longest sequence that fits alone, if no step has more than `chunk` of its tokens. */
int64_t tw_page_pool_capacity(const tw_page_pool *pool, int64_t chunk);

typedef struct tw_admission {
    const char *salt;
    const int64_t *tokens;
    int64_t length, reusable; /* the second is how many need not be computed again */
    int64_t chunk, spare_pages;
} tw_admission;

/* Starts an empty table on the longest prefix that the pool has, and returns that length. Returns
 * -1, and changes nothing, unless there is room for the rest and for the spare pages. */
int64_t tw_page_table_open(tw_page_pool *pool, tw_page_table *table, const tw_admission *wish);

/* Gives the table pages for `length` tokens, or if there is no room, none. */
bool tw_page_table_grow(tw_page_pool *pool, tw_page_table *table, int64_t length);

/* Says that the first `computed` of the tokens are in the cache for good. */
void tw_page_table_advance(tw_page_pool *pool, tw_page_table *table, const int64_t *tokens,
                           int64_t computed);

/* Keeps a snapshot, if there is room, after the table has advanced to the end of a page. Unless it
 * `lasts`, the table's next one replaces it. */
void tw_page_table_snapshot(tw_page_pool *pool, tw_page_table *table, bool lasts);

/* The number of the table's page of states, or TW_NO_PAGE. */
int64_t tw_page_table_state(const tw_page_pool *pool, const tw_page_table *table);

/* As tw_page_table_advance, and empties the table. */
void tw_page_table_release(tw_page_pool *pool, tw_page_table *table, const int64_t *tokens,
                           int64_t computed);

#endif
