#include "runtime/executor.h"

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

static void resolve(tw_tensor *tensor, const tw_place *place, const tw_operands *operands,
                    char *workspace) {
    tw_buffer *buffer = place->buffer;
    char *base = NULL;
    switch (buffer->kind) {
    case TW_BUFFER_INPUT:
        base = operands->inputs[buffer->index].data;
        tensor->identity = operands->inputs[buffer->index].identity;
        tensor->version = operands->inputs[buffer->index].version;
        tensor->is_mapped = operands->inputs[buffer->index].is_mapped;
        break;
    case TW_BUFFER_OUTPUT: base = operands->outputs[buffer->index].data; break;
    case TW_BUFFER_WORKSPACE: base = workspace + buffer->offset; break;
    case TW_BUFFER_CONSTANT: base = (char *)&buffer->constant; break;
    }
    tensor->data = base               ? base + place->offset
                   : tensor->identity ? NULL
                                      : workspace; /* released, or empty */
}

static bool run_step(const tw_step *step, tw_execution *run) {
    for (int i = 0; i < step->count; i++)
        if (step->places[i].buffer)
            resolve(&step->tensors[i], &step->places[i], run->operands, run->workspace);
    return step->action(step, run) || tw_blame(step->node, run->error);
}

const void *tw_lock_weight(const tw_execution *run, const tw_weight_key *key, tw_packer *pack,
                           void *context) {
    const void *packed = tw_weights_lock(run->weights, key, pack, context, run->error);
    if (packed) tw_pool_prefetch(run->machine.pool, tw_weights_successor(run->weights));
    return packed;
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
    if (!pack_heaviest(schedule, *run)) return false;
    if (watcher) watcher->watch(watcher, NULL, run->operands->symbols);
    for (int s = 0; s < schedule->steps.count; s++) {
        const tw_step *step = &schedule->steps.items[s];
        if (!may_go_on(run) || !run_step(step, run)) return false;
        if (watcher) watcher->watch(watcher, step->node, run->operands->symbols);
    }
    return true;
}
