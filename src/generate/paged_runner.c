#include "generate/paged_runner.h"

#include <stdlib.h>

#include "engine/engine.h"
#include "generate/placing.h"
#include "runtime/system.h"

enum { WIDTH_STEP = 4 * TW_PAGE_TOKENS }; /* masks grow by so much, since each width is scheduled */

struct tw_paged_runner {
    const tw_runner *dense;
    tw_paged_graphs graphs;
    tw_placer placer;
    tw_program *program;
    tw_cache_layout layout;
    int64_t *groups; /* of each mask, by the placer's output */
    int64_t *symbols;
    tw_tensor *inputs; /* the weights and the pools, and whatever else the latest step was given */
    tw_pages *memory;  /* by input, of the pools */
    int64_t ready_pages, most_ready_pages; /* the first have their memory, used or not */
};

static tw_binding binding_of(const tw_paged_runner *r, int input) {
    return r->graphs.body_inputs[input];
}

static bool is_pool(tw_binding binding) {
    return binding.kind == TW_BIND_POOL || binding.kind == TW_BIND_STATES;
}

/* Of an input that is a pool. */
static int64_t group_of(const tw_paged_runner *r, int input) {
    const tw_binding binding = binding_of(r, input);
    return binding.kind == TW_BIND_STATES ? TW_STATE_GROUP : r->groups[binding.index];
}

/* Setting up */

/* The last group is kept for masks without a window, and takes any that find no other. */
static int group_for(tw_cache_layout *layout, int64_t window) {
    for (int group = 0; group < layout->group_count; group++)
        if (layout->groups[group].window == window) return group;
    if (window && layout->group_count >= TW_MAX_PAGE_GROUPS - 1) return group_for(layout, 0);
    layout->groups[layout->group_count].window = window;
    return layout->group_count++;
}

static bool find_groups(tw_paged_runner *r, tw_error *error) {
    const tw_graph *body = r->graphs.body;
    r->groups = calloc((size_t)r->placer.output_count + 1, sizeof *r->groups);
    if (!r->groups) return tw_fail_memory(error);
    if (!tw_placer_find_windows(&r->placer, r->groups, error)) return false;
    for (int i = 0; i < r->placer.output_count; i++)
        if (r->graphs.placed[i].is_mask) r->groups[i] = group_for(&r->layout, r->groups[i]);
    for (int i = 0; i < body->inputs.count; i++)
        if (is_pool(binding_of(r, i)))
            r->layout.groups[group_of(r, i)].page_bytes +=
                tw_page_bytes(&body->inputs.items[i]->type);
    for (int group = 0; group < r->layout.group_count; group++)
        if (r->layout.groups[group].page_bytes == 0)
            return tw_fail(error, TW_ERROR_UNSUPPORTED, "its KV cache is empty");
    return true;
}

/* Each pool has addresses for the whole budget, and gets memory as its pages are first used. Huge
 * pages make long contexts faster, but each head takes one at once. So they are for a cache that
 * is to be filled anyway, and never gives memory back. */
static bool bind_for_good(tw_paged_runner *r, const tw_generator_settings *settings, int ranks,
                          tw_error *error) {
    const size_t budget = settings->cache_bytes;
    const bool fills = settings->prefix_bytes >= budget && r->layout.group_count == 1 &&
                       !tw_keeps_states(&r->layout);
    const tw_graph *body = r->graphs.body;
    r->symbols = calloc((size_t)body->sizes.symbols.count, sizeof *r->symbols);
    r->inputs = calloc((size_t)body->inputs.count, sizeof *r->inputs);
    r->memory = calloc((size_t)body->inputs.count, sizeof *r->memory);
    if (!r->symbols || !r->inputs || !r->memory) return tw_fail_memory(error);
    /* A rank must be the first to touch its own heads, so that they lie on its NUMA node. */
    if (fills && ranks == 1) r->most_ready_pages = tw_group_capacity(r->layout.groups, budget);
    r->symbols[r->dense->symbols[TW_STEP_BATCH]] = 1;
    r->symbols[TW_BODY_STATES] = tw_group_capacity(&r->layout.groups[TW_STATE_GROUP], budget);
    for (int i = 0; i < r->placer.output_count; i++)
        if (r->graphs.placed[i].is_mask)
            r->symbols[r->graphs.placed[i].slots_symbol] =
                TW_PAGE_TOKENS * tw_group_capacity(&r->layout.groups[r->groups[i]], budget);
    for (int i = 0; i < body->inputs.count; i++) {
        tw_tensor *input = &r->inputs[i];
        if (binding_of(r, i).kind == TW_BIND_WEIGHT)
            *input = r->dense->model->inputs.items[binding_of(r, i).index].tensor;
        if (!is_pool(binding_of(r, i))) continue;
        if (!tw_type_evaluate(&body->inputs.items[i]->type, r->symbols, input, error)) return false;
        r->memory[i] = (fills ? tw_pages_allocate : tw_pages_reserve)(tw_tensor_span(input));
        input->data = r->memory[i].data;
        if (!input->data)
            return tw_fail(error, TW_ERROR_MEMORY,
                           "out of memory for a KV cache of %zu bytes: give it a smaller budget",
                           budget);
    }
    return true;
}

tw_paged_runner *tw_paged_runner_create(tw_engine *engine, const tw_runner *dense,
                                        const tw_generator_settings *settings,
                                        tw_cache_layout *layout, tw_error *error) {
    tw_paged_runner *r = calloc(1, sizeof *r);
    if (!r) return tw_no_memory(error);
    r->dense = dense;
    r->placer = (tw_placer){.runner = dense, .graphs = &r->graphs};
    if (tw_page_graph(dense, settings->int8_cache, &r->graphs, error) &&
        tw_placer_open(&r->placer, error) && tw_placer_check(&r->placer, error) &&
        find_groups(r, error) && bind_for_good(r, settings, engine->pipeline.parallelism.tp, error))
        r->program = tw_compile(engine, r->graphs.body, error);
    *layout = r->layout;
    if (r->program) return r;
    tw_paged_runner_free(r);
    return NULL;
}

void tw_paged_runner_free(tw_paged_runner *runner) {
    if (!runner) return;
    for (int i = 0; runner->memory && i < runner->graphs.body->inputs.count; i++)
        tw_pages_free(&runner->memory[i]);
    free(runner->memory);
    free(runner->inputs);
    free(runner->symbols);
    free(runner->groups);
    tw_program_free(runner->program);
    tw_placer_close(&runner->placer);
    tw_graph_free(runner->graphs.placing);
    tw_graph_free(runner->graphs.body);
    free(runner);
}

tw_program *tw_paged_runner_program(const tw_paged_runner *runner) {
    return runner->program;
}

/* Steps */

/* With TW_NO_PAGE for `from`, it clears a page. A pool of states is like one of a single head. */
static void move_page(const tw_paged_runner *r, tw_page_move move) {
    for (int i = 0; i < r->graphs.body->inputs.count; i++) {
        if (!is_pool(binding_of(r, i)) || group_of(r, i) != move.group) continue;
        const tw_tensor *pool = &r->inputs[i];
        const bool has_states = move.group == TW_STATE_GROUP;
        const int64_t heads = has_states ? 1 : pool->shape[1];
        const int64_t pages = has_states ? pool->shape[0] : pool->shape[2] / TW_PAGE_TOKENS;
        if (tw_max(move.from, move.to) < 0 || move.from >= pages || move.to >= pages) return;
        const size_t bytes = tw_page_bytes(&r->graphs.body->inputs.items[i]->type);
        for (int64_t head = 0; head < heads; head++) {
            const size_t own = bytes / (size_t)heads;
            char *first = (char *)pool->data + (size_t)(head * pages) * own;
            if (move.to < 0)
                tw_pages_discard(first + (size_t)move.from * own, own);
            else if (move.from < 0)
                memset(first + (size_t)move.to * own, 0, own);
            else
                memcpy(first + (size_t)move.to * own, first + (size_t)move.from * own, own);
        }
    }
}

void tw_paged_runner_move(tw_paged_runner *runner, const tw_batch *batch) {
    for (int64_t i = 0; i < batch->move_count; i++)
        move_page(runner, batch->moves[i]);
    for (int64_t i = 0; i < batch->entry_count; i++)
        if (batch->entries[i].past == 0)
            move_page(runner, (tw_page_move){TW_STATE_GROUP, TW_NO_PAGE, batch->entries[i].state});
}

bool tw_paged_runner_take_memory(tw_paged_runner *runner, tw_interval unused) {
    const int64_t page = tw_max(runner->ready_pages, unused.begin);
    if (page >= tw_min(runner->most_ready_pages, unused.end)) return false;
    move_page(runner, (tw_page_move){0, TW_NO_PAGE, page});
    runner->ready_pages = page + 1;
    return true;
}

/* Writes one entry's part of an input of integers, and returns where the next one's goes. */
static int64_t *fill_part(const tw_paged_runner *r, tw_binding binding, const tw_batch_entry *entry,
                          int64_t first_row, int64_t *next) {
    const int64_t length = entry->past + entry->count, groups = r->layout.group_count;
    const int64_t *pages =
        entry->pages + (binding.kind > TW_BIND_POOL ? r->groups[binding.index] : 0);
    switch (binding.kind) {
    case TW_BIND_ROLE: /* padding has the id 0 */
        for (int64_t i = entry->past; i < length; i++)
            *next++ = entry->tokens[i] == TW_NO_TOKEN ? 0 : entry->tokens[i];
        break;
    case TW_BIND_WANTED:
        for (int64_t i = entry->count - entry->wanted; i < entry->count; i++)
            *next++ = first_row + i;
        break;
    case TW_BIND_ENDS: *next++ = first_row + entry->count; break;
    case TW_BIND_SIZES: break;
    case TW_BIND_STATE_SLOTS: *next++ = entry->state; break;
    case TW_BIND_SLOTS:
        for (int64_t i = entry->past; i < length; i++)
            *next++ = pages[i / TW_PAGE_TOKENS * groups] * TW_PAGE_TOKENS + i % TW_PAGE_TOKENS;
        break;
    default:
        for (int64_t block = 0; block < r->symbols[TW_BODY_PAGES]; block++)
            *next++ = block < tw_pages_for(length) ? pages[block * groups] : TW_NO_PAGE;
    }
    return next;
}

static bool is_filled_here(tw_binding binding) {
    return binding.kind != TW_BIND_WEIGHT && !is_pool(binding) && binding.kind != TW_BIND_PLACED;
}

static bool run_body(tw_paged_runner *r, const tw_batch *batch, const tw_tensor *logits,
                     const tw_host *host, tw_error *error) {
    const tw_graph *body = r->graphs.body;
    bool ran = true;
    for (int i = 0; ran && i < body->inputs.count; i++) {
        const tw_binding binding = binding_of(r, i);
        if (binding.kind == TW_BIND_PLACED) r->inputs[i] = r->placer.outputs[binding.index];
        if (!is_filled_here(binding)) continue;
        ran = tw_allocate_like(body->inputs.items[i], r->symbols, &r->inputs[i], error);
        int64_t *next = r->inputs[i].data;
        for (int64_t e = 0, row = 0; ran && e < batch->entry_count;
             row += batch->entries[e++].count)
            next = fill_part(r, binding, &batch->entries[e], row, next);
    }
    ran = ran && tw_program_run(r->program, r->inputs, body->inputs.count, logits, 1, host, error);
    for (int i = 0; i < body->inputs.count; i++) {
        if (!is_filled_here(binding_of(r, i))) continue;
        free(r->inputs[i].data);
        r->inputs[i].data = NULL;
    }
    return ran;
}

bool tw_paged_runner_step(tw_paged_runner *runner, const tw_batch *batch, float *logits,
                          const tw_host *host, int64_t *culprit, tw_error *error) {
    int64_t tokens = 0, width = 0;
    for (int64_t i = 0; i < batch->entry_count; i++) {
        const tw_batch_entry *entry = &batch->entries[i];
        tokens += entry->count;
        width = tw_max(width, tw_round_up(entry->past + entry->count + 1, WIDTH_STEP));
    }
    if (!tw_placer_reserve(&runner->placer, tokens, width, error)) return false;
    for (int64_t i = 0, row = 0; i < batch->entry_count; row += batch->entries[i++].count) {
        if (tw_place_entry(&runner->placer, &batch->entries[i], row, width, error)) continue;
        *culprit = i;
        return false;
    }
    int64_t *symbols = runner->symbols;
    symbols[runner->dense->symbols[TW_STEP_TOKENS]] = tokens;
    symbols[runner->dense->symbols[TW_STEP_CAPACITY]] = width;
    symbols[TW_BODY_WANTED] = tw_wanted_rows(batch);
    symbols[TW_BODY_SEQUENCES] = batch->entry_count;
    symbols[TW_BODY_PAGES] = width / TW_PAGE_TOKENS;
    const int64_t shape[] = {symbols[TW_BODY_WANTED], runner->dense->vocabulary};
    const tw_tensor output = tw_tensor_dense(logits, TW_F32, 2, shape);
    return run_body(runner, batch, &output, host, error);
}
