/* An exported step as two graphs, which together run many sequences on a paged cache.
 *
 * The *placing* graph has all that follows from where tokens stand: masks, RoPE's angles and the
 * like. It is the model's own code, and runs once for each sequence. The *body* has the rest. It
 * runs once, with the new tokens of all sequences side by side as one batch entry, and takes each
 * of the placing graph's outputs with the sequences' rows in the same order. */
#ifndef TW_GENERATE_PAGED_GRAPH_H
#define TW_GENERATE_PAGED_GRAPH_H

#include "generate/runner.h"

typedef enum tw_binding_kind {
    TW_BIND_WEIGHT, /* by the model's input */
    TW_BIND_ROLE,   /* by TW_STEP_IDS and the like */
    TW_BIND_PLACED, /* by the placing graph's output */
    TW_BIND_WANTED, /* the tokens that need logits */
    TW_BIND_ENDS,   /* of the sequences, among the tokens */
    TW_BIND_SIZES,  /* it is empty, and gives the symbols that a model may have no other use for */
    TW_BIND_STATES, /* a recurrence's, as [states, ...] */
    TW_BIND_STATE_SLOTS, /* which of those each sequence has */
    /* These are by the output that is the mask of their layers. */
    TW_BIND_POOL,  /* a layer's keys, values or scales, as [1, heads, slots, size] */
    TW_BIND_SLOTS, /* where the tokens go in a pool */
    TW_BIND_PAGES, /* [sequences, pages] */
} tw_binding_kind;

typedef struct tw_binding {
    tw_binding_kind kind;
    int index;
} tw_binding;

/* The body's symbols are the step's, these, and then each mask's slots. `capacity` is there the
 * width of the masks. */
enum { TW_BODY_WANTED = TW_STEP_SYMBOLS, TW_BODY_SEQUENCES, TW_BODY_PAGES, TW_BODY_STATES };

typedef struct tw_placed {
    int token_axis;
    bool is_mask;
    int slots_symbol; /* of a mask */
} tw_placed;

/* The body's arena holds the arrays. */
typedef struct tw_paged_graphs {
    tw_graph *placing, *body;
    tw_binding *placing_inputs, *body_inputs;
    tw_placed *placed; /* by output */
} tw_paged_graphs;

/* Fails, with the reason, if the step has no such form. The graphs are to
 * be freed in any case. */
bool tw_page_graph(const tw_runner *runner, bool int8_cache, tw_paged_graphs *graphs,
                   tw_error *error);

#endif
