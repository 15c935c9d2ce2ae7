#include "runtime/executor.h"

#include "kernels/support.h"
#include "runtime/thread_pool.h"

bool tw_blame(const tw_node *node, tw_error *error) {
    tw_error_prefix(error, "%s%s%s: ", tw_node_name(node), node->source ? " at " : "",
                    node->source ? node->source : "");
    return false;
}

void tw_schedule_free(tw_schedule *schedule) {
    tw_arena_free(&schedule->arena);
    *schedule = (tw_schedule){0};
}

static bool run_step(const tw_step *step, tw_execution *run) {
    return step->action(step, run) || tw_blame(step->node, run->error);
}

const void *tw_step_weight(const tw_step *step, const tw_execution *run, const tw_weight_key *key,
                           tw_packer *pack, void *context) {
    tw_weight_use *use = step->weight;
    for (int i = 0; i < use->ahead.count; i++) {
        const uintptr_t start = (uintptr_t)use->ahead.items[i].data;
        for (uintptr_t line = start - start % TW_CACHE_LINE;
             line < start + use->ahead.items[i].bytes; line += TW_CACHE_LINE)
            tw_prefetch_nearest(line); /* Zen 5 would drop many of the other kind */
    }
    tw_pool_prefetch(run->machine.pool, use->next ? use->next->packed : (tw_pages){0});
    return tw_weights_find(run->weights, &use->handle, key, pack, context, run->error);
}

/* A weight and its copy are both in memory while it is packed, so the largest goes first. */
static bool pack_heaviest(const tw_schedule *schedule, tw_execution run) {
    run.only_packs = true;
    return !schedule->heaviest || run_step(schedule->heaviest, &run);
}

static bool may_go_on(const tw_execution *run) {
    const tw_host *host = run->host;
    if (!host || !host->should_stop || tw_is_follower(run->operands)) return true;
    return !host->should_stop(host->context) ||
           tw_fail(run->error, TW_ERROR_INTERRUPTED, "the run was interrupted");
}

bool tw_schedule_run(const tw_schedule *schedule, tw_execution *run) {
    tw_step_watcher *watcher = run->watcher;
    tw_relocate(schedule, run);
    if (!pack_heaviest(schedule, *run)) return false;
    if (watcher) watcher->watch(watcher, NULL, run->operands->symbols);
    for (int s = 0; s < schedule->steps.count; s++) {
        const tw_step *step = &schedule->steps.items[s];
        if (!may_go_on(run) || !run_step(step, run)) return false;
        if (watcher) watcher->watch(watcher, step->node, run->operands->symbols);
    }
    return true;
}
