/* Making a program functional as it is read.
 *
 * In an exported program, tensors share memory and are written in place; a graph's values never
 * change. So each tensor is an alias: either the root of its memory, or a view of another alias. A
 * write through a view makes a new value for each of its ancestors, and a view that is read after
 * a write is taken again. */
#ifndef TW_IMPORT_PT2_ALIASES_H
#define TW_IMPORT_PT2_ALIASES_H

#include "ir/builder.h"

/* How a view is undone. */
typedef enum tw_view_kind {
    TW_VIEW_NONE,
    TW_VIEW_RESHAPE,
    TW_VIEW_TRANSPOSE, /* it is its own inverse */
    TW_VIEW_PERMUTE,
    TW_VIEW_SLICE,
    TW_VIEW_NARROW,
    TW_VIEW_SELECT,
    TW_VIEW_SPLIT,
    TW_VIEW_UNBIND,
    TW_VIEW_ONE_WAY, /* it can be read, but not written through */
    /* These two are reshapes or copies, by the layout and dtype of what they are given. */
    TW_VIEW_IF_STRIDES_ALLOW,
    TW_VIEW_IF_UNCHANGED,
} tw_view_kind;

/* These take an operator's full name, such as "aten.view.default". Each of `words` has a space on
 * either side, and stands for all of an ATen operator's overloads. */
bool tw_is_among(const char *name, const char *words);
tw_view_kind tw_view_kind_of(const char *name);

typedef struct tw_alias {
    tw_value *value;
    int writes; /* to the root, when `value` was made */
    struct tw_alias *root, *parent;
    const tw_node *view; /* the call that first made it of its parent, its first argument */
    int result, depth;
    tw_view_kind kind;
} tw_alias;

/* The aliases are allocated in `arena`. */
tw_alias *tw_alias_root(tw_arena *arena, tw_value *value);
tw_alias *tw_alias_view(tw_arena *arena, tw_alias *parent, tw_value *value, tw_view_kind kind);

/* These append to the builder's graph, and fail it for what they cannot express. */
tw_value *tw_alias_read(tw_builder *builder, tw_alias *alias);
void tw_alias_write(tw_builder *builder, tw_alias *alias, tw_value *value);

/* Appends a foreign call. With NULL for `keywords`, the arguments are positional. */
tw_node *tw_append_call(tw_builder *builder, const char *name, const tw_arg *args,
                        const char *const *keywords, int count, const tw_type *results,
                        int result_count);

/* Keeps a foreign call in the graph even if nothing uses its results. */
void tw_pin_call(tw_graph *graph, tw_node *call);

#endif
