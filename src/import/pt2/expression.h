/* The sizes and conditions of an exported program: SymPy's constructors, as in
 * Mul(Integer(2), Symbol('s0')), and the Python of its guards, as in L['x'].size()[0] % 2 == 0.
 * A condition becomes a size that is 1 or 0. */
#ifndef TW_IMPORT_PT2_EXPRESSION_H
#define TW_IMPORT_PT2_EXPRESSION_H

#include "ir/size.h"

typedef struct tw_expression_names {
    tw_sizes *sizes;
    void *context;
    /* Either may fail. `path` leads from the call's arguments to an input, with "_" between its
     * steps; the axis is -1 if that input is itself an integer. */
    bool (*symbol)(void *context, const char *name, tw_size *size);
    bool (*input_size)(void *context, const char *path, int64_t axis, tw_size *size);
} tw_expression_names;

/* False if the text is malformed, uses a name that is unknown, or needs floats. */
bool tw_read_expression(const tw_expression_names *names, const char *text, tw_size *size);

/* 1 where a <= b, or where a == b, and 0 elsewhere. */
tw_size tw_size_at_most(tw_sizes *sizes, tw_size a, tw_size b);
tw_size tw_size_same(tw_sizes *sizes, tw_size a, tw_size b);

#endif
