#include "import/pt2/aliases.h"

#include "import/call.h"

enum { MAX_VIEW_DEPTH = 256 };

/* Every ATen operator whose result may share its first argument's memory, without overloads. */
static const struct {
    const char *names;
    tw_view_kind kind;
} VIEWS[] = {
    {" view _unsafe_view view_as unflatten squeeze unsqueeze alias detach lift_fresh dropout "
     "feature_dropout alpha_dropout requires_grad positive resolve_conj resolve_neg ",
     TW_VIEW_RESHAPE},
    {" reshape reshape_as flatten ravel ", TW_VIEW_IF_STRIDES_ALLOW},
    {" to type_as contiguous ", TW_VIEW_IF_UNCHANGED},
    {" transpose t mT numpy_T swapaxes swapdims ", TW_VIEW_TRANSPOSE},
    {" permute ", TW_VIEW_PERMUTE},
    {" slice ", TW_VIEW_SLICE},
    {" narrow ", TW_VIEW_NARROW},
    {" select ", TW_VIEW_SELECT},
    {" split split_with_sizes chunk tensor_split ", TW_VIEW_SPLIT},
    {" unbind ", TW_VIEW_UNBIND},
    {" expand expand_as broadcast_to movedim moveaxis diagonal linalg_diagonal unfold as_strided "
     "_reshape_alias view_as_real view_as_complex real imag conj mH adjoint matrix_H hsplit vsplit "
     "dsplit unsafe_split unsafe_chunk atleast_1d atleast_2d atleast_3d ",
     TW_VIEW_ONE_WAY},
};

bool tw_is_among(const char *name, const char *words) {
    char word[40];
    if (strncmp(name, "aten.", 5) != 0) return false;
    tw_text_printf((tw_text[]){tw_text_over(word, sizeof word)}, " %.*s ",
                   (int)strcspn(name + 5, "."), name + 5);
    return strstr(words, word) != NULL;
}

tw_view_kind tw_view_kind_of(const char *name) {
    if (!strcmp(name, "aten.view.dtype")) return TW_VIEW_ONE_WAY;
    if (!strcmp(name, "prims.squeeze.default")) return TW_VIEW_RESHAPE;
    for (int i = 0; i < TW_COUNT_OF(VIEWS); i++)
        if (tw_is_among(name, VIEWS[i].names)) return VIEWS[i].kind;
    return TW_VIEW_NONE;
}

/* Calls */

tw_node *tw_append_call(tw_builder *builder, const char *name, const tw_arg *args,
                        const char *const *keywords, int count, const tw_type *results,
                        int result_count) {
    tw_graph *graph = builder->graph;
    tw_foreign *foreign = TW_NEW(&graph->arena, tw_foreign, 1);
    foreign->name = name;
    foreign->keywords = keywords ? keywords : TW_NEW(&graph->arena, const char *, count);
    tw_node *node =
        tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_FOREIGN], args, count, results, result_count);
    node->foreign = foreign;
    node->source = builder->source;
    return node;
}

void tw_pin_call(tw_graph *graph, tw_node *call) {
    tw_foreign *pinned = TW_NEW(&graph->arena, tw_foreign, 1);
    *pinned = *call->foreign;
    pinned->ordered = true;
    call->foreign = pinned;
}

/* The same call on another tensor. With NULL for `type`, it has the same results. */
static tw_node *repeat_call(tw_builder *builder, const tw_node *call, tw_value *x,
                            const tw_type *type) {
    tw_arena *arena = &builder->graph->arena;
    tw_arg *args = TW_NEW(arena, tw_arg, call->arg_count);
    tw_type *types = TW_NEW(arena, tw_type, call->result_count);
    for (int i = 0; i < call->arg_count; i++)
        args[i] = i ? call->args[i] : TW_TENSOR(x);
    for (int i = 0; i < call->result_count; i++)
        types[i] = type ? *type : call->results[i].type;
    return tw_append_call(builder, call->foreign->name, args, call->foreign->keywords,
                          call->arg_count, types, call->result_count);
}

/* Aliases */

tw_alias *tw_alias_root(tw_arena *arena, tw_value *value) {
    tw_alias *alias = TW_NEW(arena, tw_alias, 1);
    *alias = (tw_alias){.value = value, .root = alias};
    return alias;
}

tw_alias *tw_alias_view(tw_arena *arena, tw_alias *parent, tw_value *value, tw_view_kind kind) {
    tw_alias *alias = TW_NEW(arena, tw_alias, 1);
    if (kind == TW_VIEW_ONE_WAY && !strncmp(value->node->foreign->name, "aten.expand", 11) &&
        tw_same_type(&value->type, &parent->value->type))
        kind = TW_VIEW_RESHAPE;
    *alias = (tw_alias){value,
                        parent->root->writes,
                        parent->root,
                        parent,
                        value->node,
                        (int)(value - value->node->results),
                        parent->depth + 1,
                        kind};
    return alias;
}

static bool is_within_reach(tw_builder *builder, const tw_alias *alias) {
    return alias->depth <= MAX_VIEW_DEPTH ||
           tw_fail(builder->error, TW_ERROR_UNSUPPORTED,
                   "memory that is written in place is seen through more than %d nested views",
                   MAX_VIEW_DEPTH);
}

tw_value *tw_alias_read(tw_builder *builder, tw_alias *alias) {
    if (alias->writes != alias->root->writes && is_within_reach(builder, alias)) {
        tw_value *parent = tw_alias_read(builder, alias->parent);
        alias->value = &repeat_call(builder, alias->view, parent, NULL)->results[alias->result];
        alias->writes = alias->root->writes;
    }
    return alias->value;
}

/* Undoing views */

static tw_value *unpermute(const tw_aten_call *call, tw_value *value) {
    tw_arg dims = tw_aten_list(call, 1, "dims"), inverse[TW_MAX_RANK] = {0};
    if (dims.count != value->type.rank) return tw_aten_refuse(call);
    for (int i = 0; i < dims.count; i++)
        inverse[tw_aten_axis(call, dims.items[i], &value->type)] = TW_INT(i);
    return tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(value), TW_LIST(inverse, dims.count));
}

/* The parent, with `value` in the place of the part that the view shows. */
static tw_value *put_back(const tw_aten_call *call, const tw_alias *alias, tw_value *value) {
    tw_value *parent = tw_alias_read(call->builder, alias->parent);
    tw_view_kind kind = alias->kind;
    tw_arg dim = tw_aten_arg(call, kind == TW_VIEW_SPLIT ? 2 : 1, "dim");
    int axis = tw_aten_axis(call, dim, &parent->type);
    tw_size start = tw_size_of(kind == TW_VIEW_UNBIND ? alias->result : 0);
    for (int i = 0; kind == TW_VIEW_SPLIT && i < alias->result; i++)
        start = tw_aten_apply(call, TW_SIZE_ADD, start, alias->view->results[i].type.dims[axis]);
    if (kind != TW_VIEW_SPLIT && kind != TW_VIEW_UNBIND)
        start = tw_aten_size(call, 2, kind == TW_VIEW_SELECT ? "index" : "start", 0);
    tw_size step = kind == TW_VIEW_SLICE ? tw_aten_size(call, 4, "step", 1) : tw_size_of(1);
    tw_size end = tw_aten_apply(call, TW_SIZE_MUL, value->type.dims[axis], step);
    end = tw_aten_apply(call, TW_SIZE_ADD, start, end);
    if (!tw_size_is_valid(end)) return tw_aten_refuse(call);

    bool selects = kind == TW_VIEW_SELECT || kind == TW_VIEW_UNBIND;
    tw_arg args[] = {TW_TENSOR(parent),
                     TW_TENSOR(value),
                     TW_INT(axis),
                     TW_SIZE(start),
                     kind == TW_VIEW_SLICE ? tw_aten_arg(call, 3, "end") : TW_SIZE(end),
                     TW_SIZE(step)};
    if (!tw_arg_is_given(args[4])) args[4] = TW_NONE;
    return tw_append_call(call->builder,
                          selects ? "aten.select_scatter.default" : "aten.slice_scatter.default",
                          args, NULL, selects ? 4 : 6, &parent->type, 1)
        ->results;
}

static tw_value *undo_view(tw_builder *builder, const tw_alias *alias, tw_value *value) {
    const tw_aten_call call = {.builder = builder, .node = alias->view};
    const tw_type *whole = &alias->parent->value->type;
    switch (alias->kind) {
    case TW_VIEW_RESHAPE: return tw_emit_reshape(builder, value, whole);
    case TW_VIEW_TRANSPOSE: return repeat_call(builder, alias->view, value, whole)->results;
    case TW_VIEW_PERMUTE: return unpermute(&call, value);
    case TW_VIEW_ONE_WAY:
        tw_error_set(builder->error, TW_ERROR_UNSUPPORTED,
                     "tensorweld cannot write in place through the view %s; call "
                     "run_decompositions({}) on the program before saving it",
                     alias->view->foreign->name);
        return value;
    default: return put_back(&call, alias, value);
    }
}

void tw_alias_write(tw_builder *builder, tw_alias *alias, tw_value *value) {
    if (!is_within_reach(builder, alias)) return;
    tw_alias *written = alias;
    tw_value *whole = value;
    for (; alias->parent && !tw_failed(builder->error); alias = alias->parent)
        whole = undo_view(builder, alias, whole);
    if (tw_failed(builder->error)) return;
    if (!tw_same_type(&whole->type, &alias->value->type)) {
        tw_error_set(builder->error, TW_ERROR_UNSUPPORTED, "it turns %s into %s in place",
                     tw_show_type(&alias->value->type).text, tw_show_type(&whole->type).text);
        return;
    }
    alias->value = whole;
    written->value = value;
    written->writes = ++alias->writes;
}
