#include "generate/page_pool.h"

#include <stdlib.h>

enum { LEAST_IDLE_PAGES = 2048 / TW_PAGE_TOKENS, LEAST_SNAPSHOTS = 4, LONGEST = 1 << 24 };

static size_t bytes_of(const tw_page_pool *pool, int group) {
    return pool->layout.groups[group].page_bytes;
}

static int64_t number_of(const tw_page_pool *pool, const tw_page *page) {
    return page - pool->stores[page->group].pages;
}

/* The first block that the token at `position` sees. */
static int64_t first_block(const tw_page_pool *pool, int group, int64_t position) {
    const int64_t window = pool->layout.groups[group].window;
    return window ? tw_max(position + 1 - window, 0) / TW_PAGE_TOKENS : 0;
}

/* Single pages */

static void leave_idle(tw_page_pool *pool, tw_page *page) {
    *(page->older ? &page->older->newer : &pool->oldest) = page->newer;
    *(page->newer ? &page->newer->older : &pool->newest) = page->older;
    pool->idle_bytes -= bytes_of(pool, page->group);
}

static void push(tw_page **list, tw_page *page) {
    page->older = *list;
    *list = page;
}

static tw_page *pop(tw_page **list) {
    tw_page *page = *list;
    *list = page->older;
    return page;
}

static tw_page *use(tw_page_pool *pool, tw_page *page) {
    if (page->users++ > 0) return page;
    if (page->prefix) leave_idle(pool, page);
    pool->stores[page->group].used++;
    pool->used_bytes += bytes_of(pool, page->group);
    if (pool->used_bytes > pool->peak_bytes) pool->peak_bytes = pool->used_bytes;
    return page;
}

static void stop_using(tw_page_pool *pool, tw_page *page) {
    if (--page->users > 0) return;
    pool->stores[page->group].used--;
    pool->used_bytes -= bytes_of(pool, page->group);
    if (!page->prefix) {
        push(&pool->stores[page->group].warm, page);
        return;
    }
    page->older = pool->newest;
    page->newer = NULL;
    *(pool->newest ? &pool->newest->newer : &pool->oldest) = page;
    pool->newest = page;
    pool->idle_bytes += bytes_of(pool, page->group);
}

static void evict(tw_page_pool *pool, tw_page *page) {
    tw_prefix *prefix = page->prefix;
    leave_idle(pool, page);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every idle page is in the tree */
    prefix->pages[page->group] = NULL;
    page->prefix = NULL;
    push(&pool->stores[page->group].warm, page);
    tw_prefix_prune(prefix);
}

/* Groups have their own memory, so one's free page makes room for another's only by going back to
 * the system. */
static bool unload_a_free_page(tw_page_pool *pool) {
    for (int group = 0; group < TW_PAGE_STORES; group++) {
        struct tw_page_store *store = &pool->stores[group];
        if (!store->warm) continue;
        push(&store->cold, pop(&store->warm));
        pool->held_bytes -= bytes_of(pool, group);
        if (pool->move_count < TW_MAX_PAGE_MOVES - TW_PAGE_STORES)
            pool->moves[pool->move_count++] =
                (tw_page_move){group, number_of(pool, store->cold), TW_NO_PAGE};
        return true;
    }
    return false;
}

static bool has_too_many_idle(const tw_page_pool *pool) {
    if (pool->idle_limit) return pool->idle_bytes > pool->idle_limit;
    size_t least = LEAST_SNAPSHOTS * bytes_of(pool, TW_STATE_GROUP);
    for (int group = 0; group < pool->layout.group_count; group++)
        least += LEAST_IDLE_PAGES * bytes_of(pool, group);
    return pool->idle_bytes > least && pool->idle_bytes > 2 * pool->peak_bytes;
}

/* There must be room for it. */
static tw_page *allocate(tw_page_pool *pool, int group) {
    struct tw_page_store *store = &pool->stores[group];
    while (!store->warm) {
        const bool fits = pool->held_bytes + bytes_of(pool, group) <= pool->budget;
        if (fits && (store->cold || store->touched < store->capacity) && !has_too_many_idle(pool)) {
            tw_page *page = store->cold ? pop(&store->cold) : &store->pages[store->touched++];
            page->group = group;
            pool->held_bytes += bytes_of(pool, group);
            return use(pool, page);
        }
        if (fits || !unload_a_free_page(pool)) evict(pool, pool->oldest);
    }
    return use(pool, pop(&store->warm));
}

/* The pool */

bool tw_page_pool_open(tw_page_pool *pool, tw_error *error) {
    for (int group = 0; group < TW_PAGE_STORES; group++) {
        struct tw_page_store *store = &pool->stores[group];
        store->capacity = tw_group_capacity(&pool->layout.groups[group], pool->budget);
        store->pages = calloc((size_t)store->capacity + 1, sizeof *store->pages);
        if (!store->pages) return tw_fail_memory(error);
    }
    return true;
}

void tw_page_pool_close(tw_page_pool *pool) {
    while (pool->oldest)
        evict(pool, pool->oldest);
    for (int group = 0; group < TW_PAGE_STORES; group++)
        free(pool->stores[group].pages);
}

/* Whether so many more pages of each group can be in use. */
static bool has_room(const tw_page_pool *pool, const int64_t *pages, bool is_alone) {
    size_t bytes = is_alone ? 0 : pool->used_bytes;
    for (int group = 0; group < TW_PAGE_STORES; group++) {
        const struct tw_page_store *store = &pool->stores[group];
        if (pages[group] + (is_alone ? 0 : store->used) > store->capacity) return false;
        bytes += (size_t)tw_max(pages[group], 0) * bytes_of(pool, group);
    }
    return bytes <= pool->budget;
}

/* The most that a sequence uses at once on its way to that length. */
static void count_pages(const tw_page_pool *pool, int64_t length, int64_t chunk, int64_t *pages) {
    pages[TW_STATE_GROUP] = tw_keeps_states(&pool->layout);
    for (int group = 0; group < pool->layout.group_count; group++) {
        const int64_t window = pool->layout.groups[group].window;
        pages[group] = tw_pages_for(length);
        if (window) pages[group] = tw_min(pages[group], tw_pages_for(window + chunk) + 1);
    }
}

int64_t tw_page_pool_capacity(const tw_page_pool *pool, int64_t chunk) {
    int64_t length = 0, pages[TW_PAGE_STORES] = {0};
    for (int64_t step = LONGEST; step >= TW_PAGE_TOKENS && length < LONGEST; step /= 2) {
        count_pages(pool, length + step, chunk, pages);
        if (has_room(pool, pages, true)) length += step;
    }
    return length;
}

/* Tables */

static int64_t *entry(const tw_page_pool *pool, const tw_page_table *table, int64_t block,
                      int group) {
    return &table->numbers[block * pool->layout.group_count + group];
}

static void drop(tw_page_pool *pool, tw_page_table *table, int64_t block, int group) {
    int64_t *number = entry(pool, table, block, group);
    if (*number != TW_NO_PAGE) stop_using(pool, &pool->stores[group].pages[*number]);
    *number = TW_NO_PAGE;
}

static void hold(tw_page_table *table, tw_prefix *prefix) {
    tw_prefix *old = table->prefix;
    table->prefix = prefix;
    if (prefix) prefix->holders++;
    if (!old) return;
    old->holders--;
    tw_prefix_prune(old);
}

bool tw_page_table_grow(tw_page_pool *pool, tw_page_table *table, int64_t length) {
    int64_t pages[TW_PAGE_STORES] = {0};
    for (int group = 0; group < pool->layout.group_count; group++)
        pages[group] = tw_pages_for(length) - table->blocks;
    if (!has_room(pool, pages, false)) return false;
    for (; table->blocks < tw_pages_for(length); table->blocks++)
        for (int group = 0; group < pool->layout.group_count; group++)
            *entry(pool, table, table->blocks, group) = number_of(pool, allocate(pool, group));
    return true;
}

/* A prefix, whose last `rest` tokens are the first of the node `partial`. */
typedef struct match {
    tw_prefix *whole, *partial;
    int64_t blocks, rest;
    int64_t known_blocks; /* that the tree has, though perhaps not for use */
} match;

/* The longest for which each group still has all that the next token sees. */
static match find_match(const tw_page_pool *pool, tw_prefix *salt, const tw_admission *wish) {
    match best = {.whole = salt}, at = best;
    int64_t first_present[TW_MAX_PAGE_GROUPS] = {0};
    while (at.whole && !at.partial) {
        const int64_t start = at.blocks * TW_PAGE_TOKENS;
        int common;
        tw_prefix *next =
            tw_prefix_nearest(at.whole, wish->tokens + start, wish->reusable - start, &common);
        if (!next) break;
        bool is_usable = !tw_keeps_states(&pool->layout) ||
                         (common == TW_PAGE_TOKENS && next->pages[TW_STATE_GROUP]);
        for (int group = 0; group < pool->layout.group_count; group++) {
            if (!next->pages[group]) first_present[group] = at.blocks + 1;
            is_usable &= first_block(pool, group, start + common) >= first_present[group];
        }
        at = common == TW_PAGE_TOKENS ? (match){next, .blocks = at.blocks + 1}
                                      : (match){at.whole, next, at.blocks, .rest = common};
        if (is_usable) best = at;
    }
    best.known_blocks = at.blocks;
    return best;
}

/* The sequence goes on within that page, so it needs a copy. */
static bool copy_partial(tw_page_pool *pool, tw_page_table *table, const tw_prefix *partial) {
    const int groups = pool->layout.group_count;
    tw_page *sources[TW_MAX_PAGE_GROUPS] = {0};
    int64_t pages[TW_PAGE_STORES] = {0};
    for (int group = 0; group < groups; group++)
        pages[group] = 1 + (partial->pages[group]->users == 0);
    if (pool->move_count > TW_MAX_PAGE_MOVES - groups || !has_room(pool, pages, false))
        return false;
    for (int group = 0; group < groups; group++)
        sources[group] = use(pool, partial->pages[group]);
    tw_page_table_grow(pool, table, table->blocks * TW_PAGE_TOKENS + 1);
    for (int group = 0; group < groups; group++) {
        pool->moves[pool->move_count++] = (tw_page_move){
            group, number_of(pool, sources[group]), *entry(pool, table, table->blocks - 1, group)};
        stop_using(pool, sources[group]);
    }
    return true;
}

static bool can_copy_state(const tw_page_pool *pool, int64_t pages) {
    return pool->move_count < TW_MAX_PAGE_MOVES &&
           has_room(pool, (int64_t[TW_PAGE_STORES]){[TW_STATE_GROUP] = pages}, false);
}

static tw_page *copy_state(tw_page_pool *pool, const tw_page *source) {
    tw_page *copy = allocate(pool, TW_STATE_GROUP);
    pool->moves[pool->move_count++] =
        (tw_page_move){TW_STATE_GROUP, number_of(pool, source), number_of(pool, copy)};
    return copy;
}

/* False if there is no room for the snapshot that it goes on from, beside its own copy. */
static bool open_state(tw_page_pool *pool, tw_page_table *table) {
    tw_page *snapshot = table->blocks > 0 ? table->prefix->pages[TW_STATE_GROUP] : NULL;
    if (snapshot && !can_copy_state(pool, 2)) return false;
    table->state =
        snapshot ? copy_state(pool, use(pool, snapshot)) : allocate(pool, TW_STATE_GROUP);
    if (snapshot) stop_using(pool, snapshot);
    return true;
}

int64_t tw_page_table_open(tw_page_pool *pool, tw_page_table *table, const tw_admission *wish) {
    const int groups = pool->layout.group_count;
    tw_prefix *salt = pool->shares ? tw_prefix_of_salt(&pool->root, wish->salt) : NULL;
    hold(table, salt);
    match found = find_match(pool, salt, wish);
    const int64_t whole_length = found.blocks * TW_PAGE_TOKENS;

    /* Its pages are those from where the window starts, with or without the rest. */
    int64_t pages[TW_PAGE_STORES] = {0};
    count_pages(pool, wish->length, wish->chunk, pages);
    for (int group = 0; group < groups; group++) {
        const tw_prefix *node = found.whole;
        for (int64_t block = found.blocks; !pool->layout.groups[group].window && block > 0;
             block--) {
            pages[group] -= node->pages[group]->users > 0;
            node = node->parent;
        }
        pages[group] += wish->spare_pages;
    }
    if (!has_room(pool, pages, false)) {
        hold(table, NULL);
        return -1;
    }

    bool needs_rest = false;
    const tw_prefix *node = found.whole;
    for (int64_t block = found.blocks - 1; block >= 0; block--, node = node->parent) {
        for (int group = 0; group < groups; group++) {
            tw_page *page =
                block >= first_block(pool, group, whole_length) ? node->pages[group] : NULL;
            *entry(pool, table, block, group) =
                page ? number_of(pool, use(pool, page)) : TW_NO_PAGE;
            needs_rest |= !page && block >= first_block(pool, group, whole_length);
        }
    }
    hold(table, found.whole);
    table->blocks = table->shared_blocks = found.blocks;
    table->fork = found.known_blocks * TW_PAGE_TOKENS;
    if (tw_keeps_states(&pool->layout) && !needs_rest) needs_rest = !open_state(pool, table);
    if (found.partial && copy_partial(pool, table, found.partial)) {
        tw_page_table_advance(pool, table, wish->tokens, whole_length + found.rest);
        return whole_length + found.rest;
    }
    if (!needs_rest) return whole_length;
    tw_page_table_release(pool, table, wish->tokens, whole_length);
    tw_admission afresh = *wish;
    afresh.reusable = 0;
    return tw_page_table_open(pool, table, &afresh);
}

/* A prefix that the new one covers is of no more use. */
static void evict_covered(tw_page_pool *pool, const tw_prefix *made, const int64_t *tokens) {
    for (tw_prefix *other = made->parent->children, *next; other; other = next) {
        next = other->next;
        if (other->count >= made->count ||
            tw_prefix_common(other, tokens, made->count) < other->count)
            continue;
        other->holders++;
        for (int group = 0; group < pool->layout.group_count; group++)
            if (other->pages[group]) evict(pool, other->pages[group]);
        other->holders--;
        tw_prefix_prune(other);
    }
}

/* Puts the table's next block in the tree. Where the tree has those tokens already, its pages have
 * the same bits, and the table takes them instead. */
static void share_block(tw_page_pool *pool, tw_page_table *table, const int64_t *tokens,
                        int count) {
    const int64_t block = table->shared_blocks++;
    tokens += block * TW_PAGE_TOKENS;
    tw_prefix *prefix = tw_prefix_child(table->prefix, tokens, count);
    hold(table, prefix);
    if (!prefix) return;
    for (int group = 0; group < pool->layout.group_count; group++) {
        int64_t *number = entry(pool, table, block, group);
        tw_page *own = &pool->stores[group].pages[*number];
        if (!prefix->pages[group]) {
            prefix->pages[group] = own;
            own->prefix = prefix;
        } else {
            stop_using(pool, own);
            *number = number_of(pool, use(pool, prefix->pages[group]));
        }
    }
    evict_covered(pool, prefix, tokens);
}

void tw_page_table_advance(tw_page_pool *pool, tw_page_table *table, const int64_t *tokens,
                           int64_t computed) {
    while (table->prefix && table->shared_blocks < computed / TW_PAGE_TOKENS)
        share_block(pool, table, tokens, TW_PAGE_TOKENS);
    for (int group = 0; group < pool->layout.group_count; group++)
        for (int64_t block = first_block(pool, group, computed) - 1;
             block >= 0 && *entry(pool, table, block, group) != TW_NO_PAGE; block--)
            drop(pool, table, block, group);
}

void tw_page_table_snapshot(tw_page_pool *pool, tw_page_table *table, bool lasts) {
    tw_prefix *end = table->prefix, *earlier = end;
    if (!end || end->pages[TW_STATE_GROUP]) return;
    for (int64_t block = table->shared_blocks; table->passing && block > table->passing; block--)
        earlier = earlier->parent;
    if (earlier->pages[TW_STATE_GROUP]) evict(pool, earlier->pages[TW_STATE_GROUP]);
    table->passing = lasts ? 0 : table->shared_blocks;
    if (!can_copy_state(pool, 1)) return;
    tw_page *copy = end->pages[TW_STATE_GROUP] = copy_state(pool, table->state);
    copy->prefix = end;
    stop_using(pool, copy);
}

int64_t tw_page_table_state(const tw_page_pool *pool, const tw_page_table *table) {
    return table->state ? number_of(pool, table->state) : TW_NO_PAGE;
}

/* The last pages go first, so that they are evicted before those that more prefixes start with. */
void tw_page_table_release(tw_page_pool *pool, tw_page_table *table, const int64_t *tokens,
                           int64_t computed) {
    tw_page_table_advance(pool, table, tokens, computed);
    const int rest = (int)(computed % TW_PAGE_TOKENS);
    if (table->prefix && rest > 0 && !table->state) {
        int common;
        const tw_prefix *nearest =
            tw_prefix_nearest(table->prefix, tokens + computed - rest, rest, &common);
        if (common < rest || nearest->count == rest) share_block(pool, table, tokens, rest);
    }
    while (table->blocks > 0) {
        table->blocks--;
        for (int group = 0; group < pool->layout.group_count; group++)
            drop(pool, table, table->blocks, group);
    }
    if (table->state) stop_using(pool, table->state);
    table->state = NULL;
    table->shared_blocks = table->passing = 0;
    hold(table, NULL);
}
