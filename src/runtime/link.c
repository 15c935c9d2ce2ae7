/* Linking a schedule: tying its steps to the memory of a call, and to each other.
 *
 * A decoder's step has thousands of tensors, of which a handful move between calls. So they are
 * listed apart from the steps, like a linker's relocations, and only those that moved are touched.
 */
#include "kernels/quantisers.h"
#include "kernels/support.h"
#include "runtime/executor.h"

enum { DETAIL_BYTES = 4 * TW_CACHE_LINE, SMALL_PARAMETER_BYTES = 32 << 10 };

typedef struct relocation {
    tw_tensor *tensor;
    size_t offset; /* in the workspace, or in the call's tensor */
} relocation;

/* Of a tensor in an input or an output. */
typedef struct edge_relocation {
    relocation place;
    tw_buffer_kind kind;
    int index;
    tw_weight_handle *handle; /* that the tensor is a key of, or NULL */
    tw_weight_use *fetcher;   /* that prefetches the tensor, as its `region`, or NULL */
    int region;

    /* What that input or output last was. */
    bool is_mapped;
    const void *data;
    uint64_t identity, version;
} edge_relocation;

struct tw_relocations {
    TW_VECTOR(relocation) temporaries;
    TW_VECTOR(edge_relocation) edges;
    bool are_applied;
    const void *workspace;
};

static int fetch_ahead(tw_arena *arena, tw_weight_use *fetcher, const void *data, size_t bytes) {
    return fetcher ? TW_PUSH(arena, fetcher->ahead, ((tw_pages){(void *)data, bytes})) : 0;
}

static void link_place(tw_schedule *schedule, const tw_step *step, int index,
                       tw_weight_use *fetcher) {
    tw_arena *arena = &schedule->arena;
    const tw_place *place = &step->places[index];
    tw_buffer *buffer = place->buffer;
    tw_tensor *tensor = &step->tensors[index];
    const bool is_key = index >= step->count - step->key_count;
    if (!is_key) fetch_ahead(arena, fetcher, tensor, sizeof *tensor);
    if (buffer->kind == TW_BUFFER_CONSTANT) {
        tensor->data = (char *)&buffer->constant + place->offset;
    } else if (buffer->kind == TW_BUFFER_WORKSPACE) {
        TW_PUSH(arena, schedule->relocations->temporaries,
                ((relocation){tensor, buffer->offset + place->offset}));
    } else {
        edge_relocation edge = {{tensor, place->offset}, buffer->kind, .index = buffer->index};
        if (is_key) {
            edge.handle = &step->weight->handle;
        } else if (tensor->identity && tw_tensor_span(tensor) <= SMALL_PARAMETER_BYTES) {
            edge.fetcher = fetcher;
            edge.region = fetch_ahead(arena, fetcher, NULL, tw_tensor_span(tensor));
        }
        TW_PUSH(arena, schedule->relocations->edges, edge);
    }
}

/* Of a stack of experts, nobody knows which will be read. */
static const tw_weight_handle *predictable(const tw_step *step) {
    return step->tensors[step->count - step->key_count].rank < 3 ? &step->weight->handle : NULL;
}

void tw_link_schedule(tw_schedule *schedule) {
    tw_arena *arena = &schedule->arena;
    tw_plan_memory(schedule);
    schedule->relocations = TW_NEW(arena, struct tw_relocations, 1);
    tw_weight_use *latest = NULL;
    const tw_step *first = NULL;
    for (int s = 0; s < schedule->steps.count; s++) {
        tw_step *step = &schedule->steps.items[s];
        const tw_node *node = step->node;
        if (step->key_count) step->weight = TW_NEW(arena, tw_weight_use, 1);
        fetch_ahead(arena, latest, step, sizeof *step);
        fetch_ahead(arena, latest, node, TW_CACHE_LINE);
        if (step->quantiser) fetch_ahead(arena, latest, step->quantiser, sizeof *step->quantiser);
        if (step->detail)
            fetch_ahead(arena, latest, step->detail, DETAIL_BYTES);
        else if (!step->quantiser)
            fetch_ahead(arena, latest, node->args, (size_t)node->arg_count * sizeof *node->args);
        for (int i = 0; i < step->count; i++)
            if (step->places[i].buffer) link_place(schedule, step, i, latest);
        if (!step->weight) continue;
        fetch_ahead(arena, latest, step->weight, sizeof *step->weight);
        if (latest) latest->next = predictable(step);
        latest = step->weight;
        if (!first) first = step;
    }
    if (latest) latest->next = predictable(first); /* for the next run */
}

static bool has_moved(const edge_relocation *edge, const tw_tensor *given) {
    return edge->data != given->data || edge->identity != given->identity ||
           edge->version != given->version || edge->is_mapped != given->is_mapped;
}

static void move_edge(edge_relocation *edge, const tw_tensor *given, void *workspace) {
    tw_tensor *tensor = edge->place.tensor;
    edge->data = given->data;
    edge->identity = given->identity;
    edge->version = given->version;
    edge->is_mapped = given->is_mapped;
    if (edge->kind == TW_BUFFER_INPUT) {
        tensor->identity = given->identity;
        tensor->version = given->version;
        tensor->is_mapped = given->is_mapped;
    }
    tensor->data = given->data        ? (char *)given->data + edge->place.offset
                   : tensor->identity ? NULL
                                      : workspace; /* released, or empty */
    if (edge->handle) *edge->handle = (tw_weight_handle){0};
    if (edge->fetcher) edge->fetcher->ahead.items[edge->region].data = tensor->data;
}

void tw_relocate(const tw_schedule *schedule, const tw_execution *run) {
    struct tw_relocations *all = schedule->relocations;
    const bool moves_all = !all->are_applied || all->workspace != run->workspace;
    all->are_applied = true;
    all->workspace = run->workspace;
    for (int i = 0; moves_all && i < all->temporaries.count; i++) {
        const relocation *temporary = &all->temporaries.items[i];
        temporary->tensor->data = (char *)run->workspace + temporary->offset;
    }
    for (int i = 0; i < all->edges.count; i++) {
        edge_relocation *edge = &all->edges.items[i];
        const tw_tensor *given =
            (edge->kind == TW_BUFFER_INPUT ? run->operands->inputs : run->operands->outputs) +
            edge->index;
        if (moves_all || has_moved(edge, given)) move_edge(edge, given, run->workspace);
    }
}
