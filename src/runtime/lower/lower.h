/* What the lowerings of the operator families share. A lowering turns one node into places for its
 * results and steps that fill them. The first failure sticks, and ends the schedule after that
 * node; until then, what these functions return is safe to use. */
#ifndef TW_RUNTIME_LOWER_LOWER_H
#define TW_RUNTIME_LOWER_LOWER_H

#include "comm/collectives.h"
#include "kernels/quantisers.h"
#include "runtime/executor.h"
#include "runtime/views.h"

typedef struct tw_chain_plan tw_chain_plan;

typedef struct tw_lowering {
    tw_schedule *schedule;
    const tw_graph *graph;
    const tw_machine *machine;
    const tw_operands *operands;
    const tw_node *node;
    tw_place *places; /* by value id; before a value is lowered, where it had best be put */
    tw_error *error;
    tw_chain_plan **chains; /* by value id; NULL unless tw_find_chains has run */
} tw_lowering;

typedef void tw_lower(tw_lowering *l);

tw_lower tw_lower_foreign;
#define TW_FAMILY(id, stem, traits) tw_lower tw_lower_##stem;
#include "ir/ops.def"

/* Lowers `node` by its family's function. */
void tw_lower_node(tw_lowering *l, const tw_node *node);

/* Chains of elementwise operators. The second is false for a node that is in none, and otherwise
 * lowers the whole chain if the node is its last. */
void tw_find_chains(tw_lowering *l);
bool tw_lower_in_chain(tw_lowering *l, const tw_node *node);

/* As tw_add_step, for a step whose first place is the x of any quantiser that the node ends with.
 * That quantiser's places are added, so `places` has room for TW_QUANTISER_PLACES more. */
enum { TW_QUANTISER_PLACES = 4 };
tw_step *tw_add_quantising_step(tw_lowering *l, tw_action *action, tw_place *places, int count);

/* For actions: the step's quantiser. It also lends the machine its scratch. */
const tw_quantise_stage *tw_quantiser_stage(const tw_step *step, tw_execution *run);

/* A copy that lasts as long as the schedule, for a step's `detail`. Looking up a node's arguments
 * by name at each run would take a few per cent of a small model's decode step. */
#define TW_DETAIL(l, value) tw_arena_copy(&(l)->schedule->arena, &(value), 1, sizeof(value))

/* For actions: a norm whose weight and bias are the step's tensors from `weight` on. */
tw_norm_stage tw_norm_stage_of(const tw_step *step, int weight);

/* Lowers a reduction if it sums a few whole rows, which then need no transposing. */
bool tw_lower_short_sum(tw_lowering *l);

/* A step that ends with an all-reduce starts with these places. The first is its result, as a
 * matrix. Its action then says where the partial result comes from. */
enum { TW_REDUCTION_PLACES = 5 };
void tw_reduction_places(tw_lowering *l, tw_place *places);
bool tw_run_reduction(const tw_step *step, tw_execution *run, tw_reduction reduction);

/* The tiles in which a product is summed have at most two sizes. */
tw_interval tw_sample_tile(const tw_tensor *out, bool longer);

tw_group tw_group_of(const tw_node *collective);

/* These two are among the ranks of the call's role. */
void tw_add_barrier(tw_lowering *l);
void tw_add_broadcast(tw_lowering *l, tw_place place);

/* What the graph stores to, such as a KV cache, is the node's to overwrite once its old value is
 * dead. */
bool tw_may_overwrite(const tw_lowering *l, const tw_value *value);

/* For writing to `target`, which need not be in an input. */
tw_store_duty tw_duty_for(const tw_lowering *l, tw_place target);

/* What is this rank's to store of a target, or of its source. */
tw_place tw_own_part(tw_store_duty duty, tw_place place);

/* Whether the node only prepares the weights of quantised linears, which lower it themselves. */
bool tw_is_deferred(const tw_node *node);

/* The node's arguments. A place for an absent one has no buffer, and passes through all below. */
tw_place tw_argument(const tw_lowering *l, const char *name);
int64_t tw_size_argument(const tw_lowering *l, const char *name);
int tw_axis_argument(const tw_lowering *l, int rank);
int64_t tw_evaluate(const tw_lowering *l, tw_size size);

/* The shape that `value` has in this call, row-major. */
tw_tensor tw_extent(const tw_lowering *l, const tw_value *value);

/* Makes and returns the row-major place of a result. `value` may be NULL. */
tw_place tw_result(tw_lowering *l, const tw_value *value);
void tw_set_result(tw_lowering *l, tw_place place);

tw_place tw_temporary(tw_lowering *l, const tw_tensor *extent);
tw_place tw_scratch(tw_lowering *l, size_t bytes);
tw_place tw_constant(tw_lowering *l, tw_arg number, tw_dtype dtype);

/* `place` repeated to the shape of `extent`. */
tw_place tw_repeated(tw_place place, const tw_tensor *extent);

/* The part of `place` that starts at `start` along an axis. */
tw_place tw_sliced(tw_place place, int axis, int64_t start, int64_t length);

/* `place`, or a copy of it, with a contiguous last axis. */
tw_place tw_rows(tw_lowering *l, tw_place place);

/* `place`, or a copy of it, with all axes but the last as one. */
tw_place tw_as_matrix(tw_lowering *l, tw_place place);

bool tw_same_place(const tw_place *a, const tw_place *b);

/* A row-major copy of `place`. */
tw_place tw_staged(tw_lowering *l, tw_place place);
void tw_add_copy(tw_lowering *l, tw_place to, tw_place from);

/* The step is valid until the next is added. */
tw_step *tw_add_step(tw_lowering *l, tw_action *action, const tw_place *places, int count);
#define TW_ADD_STEP(l, action, ...)                                                                \
    tw_add_step(l, action, (tw_place[]){__VA_ARGS__}, TW_COUNT_OF(((tw_place[]){__VA_ARGS__})))

/* The action of a step whose detail is a tw_chain, with its result and then its inputs. */
tw_action tw_run_chain;

/* For actions: one of a step's first 32 tensors, or NULL if it is absent. */
static inline const tw_tensor *tw_step_tensor(const tw_step *step, int index) {
    return step->absent >> index & 1 ? NULL : &step->tensors[index];
}

/* Whether `node` concatenates weights for linears alone, which pack straight from its pieces. */
bool tw_is_folded(const tw_node *node);

#endif
