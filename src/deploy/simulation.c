#include "deploy/simulation.h"

#include <math.h>
#include <stdlib.h>

#include "deploy/latency.h"
#include "generate/scheduler.h"

/* Clients start together, and each sends ROUNDS requests, as benchmarks have it. The first round
 * queues behind itself and the others are alike, so a few of those stand for all. The work grows
 * with the square of the clients, and for a crowd one is a large enough sample. */
enum { ROUNDS = 10, SIMULATED_ROUNDS = 3, CROWD = 512 };

/* Requests that arrive at a rate must outlast so many lifetimes of one, or the batch would still be
 * filling at the end. The first quarter warms up. */
enum { LIFETIMES = 8, FEWEST_ARRIVALS = 512, MOST_ARRIVALS = 1 << 15 };

/* Waits that grow by this share of the time that passes are an overload of that much. Between the
 * other two, a short run may be chance. */
static const double OVERLOAD = 0.02, SURELY_NONE = 0.005, SURE_OVERLOAD = 0.25;

/* A batch is still filling if the time for a token grows by this factor. */
static const double FILLING = 1.05;

typedef struct request {
    tw_scheduled scheduled;
    struct request *next; /* in a queue */
    double sent, due, first_token;
    double made, output;
    int64_t number;
} request;

/* The devices that step together. Each replica of attention has a scheduler. */
typedef struct instance {
    const tw_placement *placement;
    tw_scheduler *schedulers;
    tw_batch *batches;
    request *first_due, *last_due;
    double clock;
    double lead; /* how long before its start the next step is planned */
    int64_t active;
    bool only_prefills, only_decodes;
} instance;

typedef struct simulation {
    const tw_load *load;
    instance instances[2]; /* the first reads the prompts, and the last writes the answers */
    int instance_count;
    tw_arena arena;
    request *requests;
    int64_t most, sent, counted, ended; /* the last two are of those whose times are kept */
    tw_timed_request *ttfts, *tpots;
    double tokens, warm, end; /* the second is when a quarter of those have ended */
    double taken_in;          /* when the host is done with the latest request */
    double gain;              /* the tokens that a decoding sequence gets from a step */
    tw_error *error;
} simulation;

int64_t tw_longest_request(const tw_load *load, const tw_serving_engine *engine) {
    return load->prompt_tokens +
           (int64_t)ceil((double)load->output_tokens * (1 + engine->answer_spread));
}

/* Requests */

static void enqueue(instance *to, request *r, double due) {
    if (!to->first_due) to->last_due = NULL;
    r->due = to->last_due ? fmax(due, to->last_due->due) : due;
    r->next = NULL;
    *(to->last_due ? &to->last_due->next : &to->first_due) = r;
    to->last_due = r;
}

/* Answers' lengths are spread evenly around their mean: the golden ratio's multiples cover an
 * interval so, in any number. Equal lengths keep the clients in step for ever. */
static void send(simulation *s, double time) {
    if (s->sent == s->most) return;
    const tw_serving_engine *engine = s->instances->placement->engine;
    request *r = &s->requests[s->sent];
    const double place = fmod(0.5 + (double)s->sent * 0.6180339887498949, 1);
    r->number = s->sent++;
    r->sent = time;
    r->output = fmax(
        1, round((double)s->load->output_tokens * (1 + engine->answer_spread * (2 * place - 1))));
    s->taken_in = fmax(s->taken_in, time) + engine->intake;
    enqueue(s->instances, r, s->taken_in + engine->request);
}

static void send_at_random(simulation *s) {
    double time = 0;
    for (uint64_t i = 1; s->sent < s->most; i++) {
        send(s, time);
        const uint64_t bits = tw_hash_mix(tw_hash_mix(i, i), i);
        time -= log(((double)(bits >> 11) + 1) * 0x1p-53) / s->load->rate;
    }
}

static bool admit(simulation *s, instance *in, request *r) {
    tw_scheduler *least = in->schedulers;
    for (tw_scheduler *each = least; each < in->schedulers + in->placement->split.dp; each++)
        if (each->running + each->waiting < least->running + least->waiting) least = each;
    const int64_t length = s->load->prompt_tokens + (int64_t)r->made;
    const int64_t longest = tw_longest_request(s->load, in->placement->engine);
    r->scheduled = (tw_scheduled){.number = r->number,
                                  .tokens = r->scheduled.tokens,
                                  .prompt_length = length,
                                  .longest = longest,
                                  .first_wanted = length - 1};
    r->scheduled.pages.numbers = malloc((size_t)tw_pages_for(longest) * sizeof(int64_t));
    if (!r->scheduled.pages.numbers) return tw_fail_memory(s->error);
    tw_sequence_pretend(r->scheduled.tokens, length);
    tw_scheduler_add(least, &r->scheduled);
    in->active++;
    return true;
}

static void release(request *r) {
    tw_sequence_truncate(r->scheduled.tokens, 0);
    free(r->scheduled.pages.numbers);
    r->scheduled = (tw_scheduled){.tokens = r->scheduled.tokens};
}

static void finish(simulation *s, const request *r, double time) {
    const int64_t clients = s->load->concurrency;
    if (r->number < s->counted) {
        const double weight = clients && r->number >= clients ? (ROUNDS - 1.0) * (double)clients /
                                                                    (double)(s->counted - clients)
                                                              : 1;
        s->ttfts[r->number] = (tw_timed_request){r->first_token - r->sent, weight};
        s->tpots[r->number] =
            (tw_timed_request){(time - r->first_token) / fmax(1, r->output - 1), weight};
        s->tokens += r->output;
        if (++s->ended == s->counted / 4) s->warm = time;
        s->end = time;
    }
    if (clients) send(s, time);
}

/* The cache goes from one host to another, each rank's part on its own link. */
static double handover_seconds(const simulation *s, const tw_placement *from) {
    const tw_link *link = &from->device.links[from->device.link_count - 1];
    return link->startup + tw_sequence_bytes(from, (double)s->load->prompt_tokens) /
                               (link->bandwidth * link->efficiency);
}

/* Steps */

static request *request_of(const simulation *s, const tw_batch_entry *entry) {
    return &s->requests[entry->request];
}

/* Where prompts are read elsewhere, their chunks only take their room. */
static tw_step_shape shape_of(const simulation *s, const instance *in, const tw_batch *batch) {
    tw_step_shape shape = {0};
    for (const tw_batch_entry *e = batch->entries; e < batch->entries + batch->entry_count; e++) {
        if (in->only_decodes || (e->count == 1 && request_of(s, e)->made > 0)) {
            shape.decoding++;
            shape.context += (double)(e->past + e->count - 1);
        } else {
            tw_add_chunk(&shape, 1, (double)e->past, (double)e->count);
        }
    }
    shape.decode_tokens = shape.decoding * (1 + in->placement->split.draft_tokens);
    return shape;
}

/* The scheduler makes a chunk longer while no one decodes, by a factor of its own. In a pipeline,
 * it plans the microbatches of all stages at once, and a prompt is in only one. */
static void plan(const instance *in, tw_scheduler *scheduler, tw_batch *batch) {
    const tw_serving_engine *engine = in->placement->engine;
    const bool is_idle = !scheduler->first || !tw_is_decoding(scheduler->first);
    const double chunk =
        is_idle ? ceil(engine->idle_chunk_tokens / TW_IDLE_CHUNKS) : engine->chunk_tokens;
    scheduler->chunk_tokens =
        in->only_decodes ? INT32_MAX : (int64_t)chunk * in->placement->split.pp;
    if (in->placement->split.pp > 1 && !in->only_decodes)
        scheduler->prompt_share = (int64_t)chunk * (is_idle ? TW_IDLE_CHUNKS : 1);
    scheduler->pool.move_count = 0;
    tw_scheduler_plan(scheduler, batch);
}

/* How many steps would be like this one: until an answer ends, or the pages run out. */
static double like_steps(const simulation *s, const tw_scheduler *scheduler,
                         const tw_batch *batch) {
    const tw_page_pool *pool = &scheduler->pool;
    if (batch->entry_count == 0) return INFINITY;
    double left =
        (double)(pool->budget - pool->used_bytes) / (double)batch->entry_count; /* in pages */
    left = fmax(floor(left), 0.25) * TW_PAGE_TOKENS;
    for (const tw_batch_entry *e = batch->entries; e < batch->entries + batch->entry_count; e++) {
        const request *r = request_of(s, e);
        if (e->count > 1 || r->made == 0 || e->wanted == 0) return 1;
        if (r->output - r->made < left) left = r->output - r->made;
    }
    return ceil(left / s->gain);
}

static void advance(simulation *s, instance *in, tw_scheduler *scheduler, const tw_batch_entry *e,
                    double steps) {
    request *r = request_of(s, e);
    const int64_t before = (int64_t)r->made;
    if (e->wanted == 0) {
        tw_scheduler_advance(scheduler, &r->scheduled, e->count);
        return;
    }
    if (before == 0) r->first_token = in->clock;
    r->made = before == 0 ? 1 : fmin(r->output, r->made + steps * s->gain);
    const int64_t gained = (int64_t)r->made - before;
    tw_sequence_pretend(r->scheduled.tokens, gained);
    tw_scheduler_advance(scheduler, &r->scheduled, e->count + gained - 1);
    if (r->made < r->output && !in->only_prefills) return;
    tw_scheduler_remove(scheduler, &r->scheduled);
    release(r);
    in->active--;
    if (r->made < r->output)
        enqueue(in + 1, r, in->clock + handover_seconds(s, in->placement));
    else
        finish(s, r, in->clock);
}

/* When it next does anything. */
static double next_time(const instance *in) {
    return in->active ? in->clock : in->first_due ? fmax(in->clock, in->first_due->due) : INFINITY;
}

/* An idle engine begins when its handlers pause, or when it has waited long enough for their lock.
 * The requests that are taken in until then share its first step. */
static double waking_time(const instance *in) {
    const tw_serving_engine *engine = in->placement->engine;
    const request *r = in->first_due;
    const double latest = r->due + engine->lock;
    while (r->next && r->due < latest && r->next->sent + engine->request <= r->due)
        r = r->next;
    return fmax(in->clock, fmin(r->due, latest));
}

/* Where the ranks are the host's own threads, taking a request in stalls those that run. */
static bool admit_due(simulation *s, instance *in) {
    const bool stalls = in->active && in->placement->device.links->kind == TW_LINK_SHARED;
    if (!in->active) in->clock = waking_time(in);
    const double planned = in->clock - (in->active ? in->lead : 0);
    for (; in->first_due && in->first_due->due <= planned; in->first_due = in->first_due->next) {
        if (!admit(s, in, in->first_due)) return false;
        if (stalls) in->clock += in->placement->engine->intake;
    }
    return true;
}

/* Of each step in a stretch of like ones, which is timed once, at its middle. */
static double stretch_seconds(const simulation *s, const instance *in, tw_step_shape first,
                              double steps) {
    first.context += first.decoding * s->gain * (steps - 1) / 2;
    return tw_step_seconds(in->placement, &first);
}

/* An engine that plans a step while the last one runs hides its own time, but a request then waits
 * for one step more. */
static bool step(simulation *s, instance *in) {
    const int replicas = in->placement->split.dp;
    if (!admit_due(s, in)) return false;
    tw_step_shape busiest = {0};
    double steps = INFINITY;
    for (int i = 0; i < replicas; i++) {
        plan(in, &in->schedulers[i], &in->batches[i]);
        const tw_step_shape shape = shape_of(s, in, &in->batches[i]);
        const double tokens = shape.decode_tokens + shape.chunk_tokens;
        if (tokens > busiest.decode_tokens + busiest.chunk_tokens) busiest = shape;
        steps = fmin(steps, like_steps(s, &in->schedulers[i], &in->batches[i]));
    }
    /* Replicas that share experts are padded to the busiest, since their collectives have one size.
     */
    busiest.all_tokens = replicas * (busiest.decode_tokens + busiest.chunk_tokens);
    double horizon = in->first_due ? in->first_due->due : INFINITY;
    if (in->only_decodes) horizon = fmin(horizon, next_time(s->instances));
    /* Shorter stretches have quicker steps, so this ends at the horizon or before it. */
    double seconds = stretch_seconds(s, in, busiest, steps);
    if (steps > 1 && in->clock + steps * seconds > horizon) {
        steps = fmax(1, ceil((horizon - in->clock) / seconds));
        seconds = stretch_seconds(s, in, busiest, steps);
    }
    in->clock += steps * seconds;
    in->lead = in->placement->engine->steps_ahead * seconds;
    for (int i = 0; i < replicas; i++)
        for (int64_t e = 0; e < in->batches[i].entry_count; e++)
            advance(s, in, &in->schedulers[i], &in->batches[i].entries[e], steps);
    return true;
}

/* The run */

/* A page stands for its part of a whole request's memory, windows and recurrent states included. */
static bool open_instance(simulation *s, instance *in) {
    const tw_placement *p = in->placement;
    const int64_t longest = tw_longest_request(s->load, p->engine), pages = tw_pages_for(longest);
    const double requests = p->room_bytes / tw_sequence_bytes(p, (double)longest);
    double batch = fmin(tw_most_running(&p->split), (double)s->most);
    if (p->engine->reserves_answers && !in->only_prefills) batch = fmin(batch, floor(requests));
    tw_scheduler *schedulers = TW_NEW(&s->arena, tw_scheduler, p->split.dp);
    in->batches = TW_NEW(&s->arena, tw_batch, p->split.dp);
    in->schedulers = schedulers;
    for (int i = 0; i < p->split.dp; i++) {
        tw_scheduler *scheduler = &schedulers[i];
        scheduler->max_batch = (int64_t)batch;
        scheduler->is_paged = true;
        scheduler->pool.layout = (tw_cache_layout){1, {{.page_bytes = 1}}};
        scheduler->pool.budget =
            (size_t)fmin(fmin(requests, batch + 1) * (double)(pages + 1), TW_MOST_GROUP_PAGES);
        in->batches[i].entries = TW_NEW(&s->arena, tw_batch_entry, (int)batch);
        if (!tw_page_pool_open(&scheduler->pool, s->error)) return false;
    }
    return true;
}

static bool run(void *context) {
    simulation *s = context;
    s->requests = TW_NEW(&s->arena, request, (int)s->most);
    /* Made together, they lie together, and each step visits them all. */
    for (request *r = s->requests; r < s->requests + s->most; r++) {
        r->scheduled.tokens = tw_sequence_create(NULL, s->error);
        if (!r->scheduled.tokens) return false;
    }
    s->ttfts = TW_NEW(&s->arena, tw_timed_request, (int)s->counted);
    s->tpots = TW_NEW(&s->arena, tw_timed_request, (int)s->counted);
    instance *first = s->instances, *last = first->only_prefills ? first + 1 : first;
    for (instance *in = first; in <= last; in++)
        if (!open_instance(s, in)) return false;
    for (int64_t i = 0; i < s->load->concurrency; i++)
        send(s, 0);
    if (s->load->rate > 0) send_at_random(s);
    while (s->ended < s->counted)
        if (!step(s, next_time(first) <= next_time(last) ? first : last)) return false;
    return true;
}

/* The results */

/* From the second quarter of the requests that came at a rate to the last. Returns whether the
 * verdict is beyond chance. */
static bool judge_rate(const simulation *s, tw_serving *serving) {
    const int64_t quarter = s->counted / 4, early = quarter, late = 3 * quarter;
    const double passed =
        s->requests[late + quarter / 2].sent - s->requests[early + quarter / 2].sent;
    const double growth =
        (tw_mean_seconds(s->ttfts + late, quarter) - tw_mean_seconds(s->ttfts + early, quarter)) /
        passed;
    const bool is_filling = tw_mean_seconds(s->tpots + late, quarter) >
                            FILLING * tw_mean_seconds(s->tpots + early, quarter);
    serving->is_overloaded = growth > OVERLOAD;
    return growth > SURE_OVERLOAD || (growth < SURELY_NONE && !is_filling);
}

/* Clients that are always busy end requests at the rate that Little's law gives. */
static void summarise(simulation *s, tw_serving *serving) {
    const tw_serving_engine *engine = s->instances->placement->engine;
    const double output = s->tokens / (double)s->counted;
    const int64_t first = s->load->rate > 0 ? s->counted / 4 : 0;
    serving->ttft = tw_latency_of(s->ttfts + first, s->counted - first, engine->ttft_error);
    serving->tpot = tw_latency_of(s->tpots + first, s->counted - first, engine->tpot_error);
    const double request_ms = serving->ttft.mean_ms + (output - 1) * serving->tpot.mean_ms;
    serving->requests_per_s =
        s->load->concurrency ? 1e3 * (double)s->load->concurrency / request_ms
        : serving->is_overloaded
            ? fmin(s->load->rate, (double)(s->counted - first) / (s->end - s->warm))
            : s->load->rate;
    serving->tokens_per_s = serving->requests_per_s * output;
    serving->tokens_per_s_per_device = serving->tokens_per_s / serving->devices;
}

/* Keeps the times of `counted` requests. More are sent, so that the last of those have company. */
static bool simulate(const tw_placement *placement, const tw_placement *prefill, int64_t counted,
                     tw_serving *serving, bool *is_sure, tw_error *error) {
    const tw_load *load = &serving->load;
    simulation s = {load, .instance_count = prefill ? 2 : 1, .counted = counted, .gain = 1,
                    .error = error};
    s.most = counted + (load->concurrency ? 2 * load->concurrency : counted / 4);
    serving->preemptions = 0;
    s.instances[0] = (instance){prefill, .only_prefills = true};
    s.instances[s.instance_count - 1] = (instance){placement, .only_decodes = prefill != NULL};
    for (int i = 0; i < placement->split.draft_tokens; i++)
        s.gain = 1 + placement->split.acceptance * s.gain;
    const bool has_run = tw_arena_try(&s.arena, run, &s, error);
    if (has_run && load->rate > 0) *is_sure = judge_rate(&s, serving);
    if (has_run) summarise(&s, serving);
    for (int64_t i = 0; s.requests && i < s.most; i++) {
        tw_sequence_free(s.requests[i].scheduled.tokens);
        free(s.requests[i].scheduled.pages.numbers);
    }
    for (const instance *in = s.instances; in < s.instances + s.instance_count; in++) {
        for (int i = 0; in->schedulers && i < in->placement->split.dp; i++) {
            serving->preemptions += in->schedulers[i].preemptions;
            tw_page_pool_close(&in->schedulers[i].pool);
        }
    }
    tw_arena_free(&s.arena);
    return has_run;
}

/* Beyond a full batch, more requests in flight only wait. */
static int64_t arrivals_to_settle(const tw_placement *p, const tw_serving *s) {
    const double ms = s->ttft.mean_ms + (double)(s->load.output_tokens - 1) * s->tpot.mean_ms;
    const double running = fmin(s->load.rate * ms / 1e3, tw_most_running(&p->split) * s->dp);
    return LIFETIMES * (int64_t)ceil(running);
}

bool tw_simulate(const tw_placement *placement, const tw_placement *prefill, tw_serving *serving,
                 bool *has_settled, tw_error *error) {
    const int64_t clients = serving->load.concurrency;
    bool is_sure = false;
    *has_settled = true;
    if (clients)
        return simulate(placement, prefill, (SIMULATED_ROUNDS - (clients > CROWD)) * clients,
                        serving, &is_sure, error);
    for (int64_t arrivals = FEWEST_ARRIVALS;;) {
        if (!simulate(placement, prefill, arrivals, serving, &is_sure, error)) return false;
        const int64_t needed = arrivals_to_settle(placement, serving);
        *has_settled = arrivals >= needed;
        if ((*has_settled && is_sure) || arrivals == MOST_ARRIVALS) return true;
        arrivals = tw_min(tw_max(2 * arrivals, needed), MOST_ARRIVALS);
    }
}
