#include "generate/scheduler.h"

enum { MOST_SCORED_TOKENS = 64 }; /* of a prompt in one step, which bounds the logits */

/* A chat's next turn may spell the start of this one's answer otherwise. */
enum { UNSETTLED_TOKENS = 8 };

void tw_drop_guesses(tw_scheduled *request) {
    int64_t length;
    tw_certain_tokens(request, &length);
    tw_sequence_truncate(request->tokens, length);
    request->guesses = 0;
}

void tw_scheduler_add(tw_scheduler *scheduler, tw_scheduled *request) {
    request->earlier = scheduler->last;
    *(scheduler->last ? &scheduler->last->later : &scheduler->first) = request;
    scheduler->last = request;
    request->reused = -1;
    scheduler->waiting++;
}

static void set_aside(tw_scheduler *scheduler, tw_scheduled *request) {
    int64_t length;
    tw_drop_guesses(request);
    tw_page_table_release(&scheduler->pool, &request->pages, tw_certain_tokens(request, &length),
                          request->computed);
    request->is_running = false;
    request->computed = request->count = 0;
    scheduler->running--;
    scheduler->waiting++;
}

void tw_scheduler_remove(tw_scheduler *scheduler, tw_scheduled *request) {
    if (request->is_running) set_aside(scheduler, request);
    *(request->earlier ? &request->earlier->later : &scheduler->first) = request->later;
    *(request->later ? &request->later->earlier : &scheduler->last) = request->earlier;
    scheduler->waiting--;
}

/* A page is left for each that runs, or the newcomer would soon be preempted again. */
static bool admit(tw_scheduler *scheduler, tw_scheduled *request) {
    if (scheduler->running == scheduler->max_batch) return false;
    tw_admission wish = {request->salt, .reusable = request->first_wanted,
                         .chunk = tw_longest_chunk(scheduler),
                         .spare_pages = scheduler->is_paged ? scheduler->running : 0};
    wish.tokens = tw_certain_tokens(request, &wish.length);
    if (!scheduler->is_paged) wish.length = request->longest;
    const int64_t reused = tw_page_table_open(&scheduler->pool, &request->pages, &wish);
    if (reused < 0) return false;
    if (!scheduler->is_paged) tw_page_table_grow(&scheduler->pool, &request->pages, wish.length);
    request->computed = reused;
    if (request->reused < 0) request->reused = reused;
    request->is_running = true;
    scheduler->running++;
    scheduler->waiting--;
    return true;
}

/* False if the request itself had to make room. */
static bool find_pages(tw_scheduler *scheduler, tw_scheduled *request, bool *has_preempted) {
    while (!tw_page_table_grow(&scheduler->pool, &request->pages,
                               request->computed + request->count)) {
        if (request->guesses > 0) {
            request->count = 1;
            tw_drop_guesses(request);
            continue;
        }
        tw_scheduled *latest = request;
        while (latest->later && latest->later->is_running)
            latest = latest->later;
        set_aside(scheduler, latest);
        scheduler->preemptions++;
        *has_preempted = true;
        if (latest == request) return false;
    }
    return true;
}

void tw_scheduler_restart(tw_scheduler *scheduler) {
    for (tw_scheduled *each = scheduler->first; each && each->is_running; each = each->later)
        set_aside(scheduler, each);
}

/* The next length at which later requests are likely to want a snapshot: where this one leaves the
 * known prefixes, as after a system prompt, and near its prompt's end. INT64_MAX if there is none.
 */
static int64_t next_mark(const tw_scheduled *request) {
    if (!request->pages.state || !request->pages.prefix) return INT64_MAX;
    const int64_t settled = request->prompt_length - UNSETTLED_TOKENS;
    const int64_t marks[] = {request->pages.fork, settled - settled % TW_PAGE_TOKENS};
    int64_t next = INT64_MAX;
    for (int i = 0; i < 2; i++)
        if (marks[i] > request->computed) next = tw_min(next, marks[i]);
    return next;
}

/* How many of a request's tokens the step takes. Those of a prompt come out of `room`. */
static int64_t share_of(const tw_scheduler *scheduler, const tw_scheduled *request, int64_t *room) {
    int64_t length;
    tw_certain_tokens(request, &length);
    if (tw_is_decoding(request)) return 1 + request->guesses;
    const int64_t scored = scheduler->is_paged ? MOST_SCORED_TOKENS : 1;
    const int64_t end = tw_min(tw_min(length, request->first_wanted + scored), next_mark(request));
    const int64_t count = end - request->computed;
    const int64_t most = scheduler->prompt_share ? tw_min(scheduler->prompt_share, *room) : *room;
    const int64_t taken = scheduler->is_paged ? tw_min(count, most) : count;
    *room -= taken;
    return taken;
}

void tw_scheduler_plan(tw_scheduler *scheduler, tw_batch *batch) {
    int64_t room = TW_IDLE_CHUNKS * scheduler->chunk_tokens;
    for (tw_scheduled *each = scheduler->first; each && each->is_running; each = each->later) {
        if (tw_is_decoding(each)) room = scheduler->chunk_tokens;
        each->count = 0;
    }
    bool has_preempted = false;
    batch->entry_count = 0;
    for (tw_scheduled *each = scheduler->first; each; each = each->later) {
        if (!each->is_running && (has_preempted || room <= 0 || !admit(scheduler, each))) break;
        each->count = share_of(scheduler, each, &room);
        if (each->count == 0) continue;
        if (!find_pages(scheduler, each, &has_preempted)) break;
        int64_t length;
        batch->entries[batch->entry_count++] =
            (tw_batch_entry){each->number,
                             each->computed,
                             each->count,
                             tw_max(each->computed + each->count - each->first_wanted, 0),
                             tw_sequence_tokens(each->tokens, &length),
                             each->pages.numbers,
                             tw_page_table_state(&scheduler->pool, &each->pages),
                             each->source};
    }
    batch->moves = scheduler->pool.moves;
    batch->move_count = scheduler->pool.move_count;
}

void tw_scheduler_advance(tw_scheduler *scheduler, tw_scheduled *request, int64_t count) {
    int64_t length;
    const int64_t mark = next_mark(request);
    request->computed += count;
    request->first_wanted = tw_max(request->first_wanted, request->computed);
    tw_page_table_advance(&scheduler->pool, &request->pages, tw_certain_tokens(request, &length),
                          request->computed);
    if (request->pages.state && count > 0 && request->computed % TW_PAGE_TOKENS == 0)
        tw_page_table_snapshot(&scheduler->pool, &request->pages, request->computed == mark);
}
