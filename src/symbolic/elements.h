/* One element of a symbolic tensor, as a term over the elements of the inputs. Views become
 * arithmetic on its coordinates, so two tensors are equal if their elements are one term. */
#ifndef TW_SYMBOLIC_ELEMENTS_H
#define TW_SYMBOLIC_ELEMENTS_H

#include "symbolic/tensors.h"

typedef struct tw_position {
    tw_sym_term *at[TW_MAX_RANK]; /* from the last axis; each lies within its axis */
    tw_sym_term *rank;            /* that holds the tensor */
} tw_position;

/* All facts about types must have been assumed by then. */
tw_sym_term *tw_element_at(tw_path *path, const tw_sym_tensor *tensor, tw_position position);

#endif
