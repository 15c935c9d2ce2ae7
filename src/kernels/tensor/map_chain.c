/* A chain of elementwise operators. Each link runs the loop that it would run alone, and so gives
 * the same bits, but on one chunk at a time, whose values stay in the first-level cache. */
#include "kernels/tensor/mapping.h"

enum { CHUNK_BYTES = 20 << 10 }; /* for all links together */

_Static_assert(TW_WALK_TENSORS - TW_CHAIN_INPUTS >= 1, "one walk takes them all");
_Static_assert(CHUNK_BYTES >= sizeof(double) * TW_CHAIN_LINKS * TW_CACHE_LINE, "a chunk has room");

typedef struct chain_job {
    const tw_chain *chain;
    tw_mapping mappings[TW_CHAIN_LINKS];
    int64_t sizes[TW_CHAIN_LINKS]; /* of each link's elements */
    int64_t chunk;                 /* in elements */
} chain_job;

/* Where each input and each link has the current chunk. */
typedef struct chunks {
    char *data[TW_CHAIN_INPUTS + TW_CHAIN_LINKS];
    int64_t steps[TW_CHAIN_INPUTS + TW_CHAIN_LINKS];
} chunks;

static void run_link(chain_job *job, const chunks *at, int index, int64_t length) {
    const tw_chain_link *link = &job->chain->links[index];
    tw_strided_run run; /* not cleared: few of its tensors are in use */
    run.length = length;
    for (int i = 0; i <= link->operand_count; i++) {
        const int value = i == 0 ? TW_CHAIN_INPUTS + index : link->operands[i - 1];
        run.data[i] = at->data[value];
        run.steps[i] = at->steps[value];
    }
    job->mappings[index].visit(&job->mappings[index], &run);
}

static void visit_chain(void *context, const tw_strided_run *run) {
    chain_job *job = context;
    const tw_chain *chain = job->chain;
    _Alignas(TW_CACHE_LINE) char memory[CHUNK_BYTES];
    chunks at = {0};
    for (int64_t i = 0, used = 0; i < chain->link_count; used += job->chunk * job->sizes[i++]) {
        at.data[TW_CHAIN_INPUTS + i] = memory + used;
        at.steps[TW_CHAIN_INPUTS + i] = job->sizes[i];
    }
    for (int64_t done = 0; done < run->length; done += job->chunk) {
        for (int i = 0; i <= chain->input_count; i++) {
            const int value = i == 0 ? TW_CHAIN_INPUTS + chain->link_count - 1 : i - 1;
            at.data[value] = run->data[i] + done * run->steps[i];
            at.steps[value] = run->steps[i];
        }
        for (int i = 0; i < chain->link_count; i++)
            run_link(job, &at, i, tw_min(job->chunk, run->length - done));
    }
}

static tw_mapping plan_link(const tw_kernel_set *set, const tw_chain *chain,
                            const tw_chain_link *link, const tw_tensor *inputs) {
    static void (*const PLANS[])(tw_mapping *) = {[TW_LINK_MAP] = tw_plan_map,
                                                  [TW_LINK_COPY] = tw_plan_copy,
                                                  [TW_LINK_WHERE] = tw_plan_where};
    tw_mapping mapping = {
        .set = set, .op = link->op, .count = link->operand_count, .dtypes = {link->dtype}};
    for (int i = 0; i < link->operand_count; i++) {
        const int value = link->operands[i];
        mapping.dtypes[1 + i] = value < TW_CHAIN_INPUTS
                                    ? inputs[value].dtype
                                    : chain->links[value - TW_CHAIN_INPUTS].dtype;
    }
    PLANS[link->kind](&mapping);
    return mapping;
}

void tw_map_chain(const tw_machine *machine, const tw_chain *chain, const tw_tensor *out,
                  const tw_tensor *inputs) {
    chain_job job = {.chain = chain};
    tw_walk walk = {.tensors = {out}, .count = 1 + chain->input_count, .context = &job};
    for (int i = 0; i < chain->input_count; i++)
        walk.tensors[1 + i] = &inputs[i];
    int64_t bytes = 0;
    for (int i = 0; i < chain->link_count; i++) {
        job.mappings[i] = plan_link(machine->set, chain, &chain->links[i], inputs);
        bytes += job.sizes[i] = (int64_t)tw_dtype_size(chain->links[i].dtype);
        walk.work += job.mappings[i].work;
    }
    job.chunk = CHUNK_BYTES / tw_max(bytes, 1) / TW_CACHE_LINE * TW_CACHE_LINE;
    tw_walk_elements(machine, &walk, visit_chain);
}
