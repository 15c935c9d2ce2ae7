/* The least that a node must do, whatever runs it. */
#ifndef TW_COST_WORK_H
#define TW_COST_WORK_H

#include "ir/graph.h"

enum { TW_QUANTISER_OPS = 6 }; /* vector operations for each element */

typedef enum tw_work_kind {
    TW_WORK_NONE,
    TW_WORK_VECTOR,
    TW_WORK_PRODUCT,
    TW_WORK_ATTENTION,
} tw_work_kind;

typedef struct tw_work {
    tw_work_kind kind;
    double ops;     /* a multiply-add is two */
    double bytes;   /* read and written, each once */
    tw_dtype dtype; /* of a product's first factor; f32 for all else */

    /* Of one of the products that make up the work, for the efficiency of its shape. */
    double rows, columns, depth;
    double left_elements, right_elements, right_bytes;
    bool is_routed;       /* its rows go to experts */
    bool has_headroom;    /* its rotated rows can leave it, for kernels with narrower sums */
    bool is_mixed;        /* the second factor must be widened to the first one's dtype */
    bool has_bf16_weight; /* that factor is one, and is prepared beforehand */
} tw_work;

/* The bytes of a value, as it is seen and not as it is stored. */
double tw_bytes_of(const tw_value *value, const int64_t *symbols);

/* The same, but what a view only repeats is read once. */
double tw_bytes_read(const tw_value *value, const int64_t *symbols);

/* Whether `value` is a parameter, or is prepared from parameters once and for all. */
bool tw_is_prepared(const tw_value *value);

/* `context` is how many keys attention sees before those of the new tokens; with -1, it sees all
 * that it is given. A view costs nothing, and a scatter works in place. Of a collective, this is
 * the product that it may start with. */
tw_work tw_node_work(const tw_node *node, const int64_t *symbols, int64_t context);

/* The add and the norm that an all-reduce may end with. */
tw_work tw_ending_work(const tw_node *collective, const int64_t *symbols);

#endif
