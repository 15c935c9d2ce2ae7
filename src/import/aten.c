#include "import/aten.h"

#include "import/call.h"

static const tw_aten_row *const TABLES[] = {
    TW_ATEN_VIEWS,     TW_ATEN_MOVEMENT,     TW_ATEN_ELEMENTWISE, TW_ATEN_COMPUTE,
    TW_ATEN_COMPOSITE, TW_ATEN_COLLECTIVES,  TW_ATEN_ROUTING,     TW_ATEN_COMPLEX,
    TW_ATEN_FUNCTIONS, TW_ATEN_ARRANGEMENTS, TW_ATEN_CONVOLUTIONS};

static const char *next_name(const char *name) {
    name += strcspn(name, " ");
    return name + strspn(name, " ");
}

static void index_rows(tw_arena *arena, tw_table *rows) {
    for (int i = 0; i < TW_COUNT_OF(TABLES); i++)
        for (const tw_aten_row *row = TABLES[i]; row->names; row++)
            for (const char *at = row->names; *at; at = next_name(at))
                *tw_table_named(arena, rows, at, strcspn(at, " ")) = (void *)row;
}

/* "aten.add.Tensor" in the namespace "aten." is "add.Tensor". NULL if it is in another. */
static const char *short_name(const char *name, const char *space, size_t *length) {
    if (strncmp(name, space, strlen(space)) != 0) return NULL;
    name += strlen(space);
    const char *overload = strrchr(name, '.');
    *length =
        overload && strcmp(overload, ".default") == 0 ? (size_t)(overload - name) : strlen(name);
    return name;
}

/* torch.ops.tensorweld.NAME has the signature of the native operator, except that a quantising norm
 * has its last result only on request. */
static tw_value *translate_own(tw_aten_call *call) {
    const tw_op *op = &TW_OPS[call->variant];
    const tw_node *node = call->node;
    tw_arg args[TW_MAX_PARAMS] = {0};
    for (int i = 0; i < node->arg_count; i++) {
        const char *keyword = node->foreign->keywords[i];
        if (keyword && !strcmp(keyword, "return_norm")) continue;
        int position = tw_op_place(op, i, keyword, call->builder->error);
        if (position >= 0) args[position] = node->args[i];
    }
    tw_node *native = tw_build(call->builder, op, args, op->param_count);
    if (!native || native->result_count < node->result_count) return tw_aten_refuse(call);
    for (int i = 0; i < node->result_count; i++)
        call->results[i] = &native->results[i];
    return native->results;
}

bool tw_aten_is_known(const char *full_name) {
    size_t length = 0;
    const char *name = short_name(full_name, "aten.", &length);
    for (int i = 0; name && i < TW_COUNT_OF(TABLES); i++)
        for (const tw_aten_row *row = TABLES[i]; row->names; row++)
            for (const char *at = row->names; *at; at = next_name(at))
                if (strcspn(at, " ") == length && !memcmp(at, name, length)) return true;
    return short_name(full_name, "tensorweld.", &length) != NULL;
}

void tw_aten_list_operators(tw_text *text) {
    for (int i = 0; i < TW_COUNT_OF(TABLES); i++)
        for (const tw_aten_row *row = TABLES[i]; row->names; row++)
            for (const char *at = row->names; *at; at = next_name(at))
                tw_text_printf(text, "%.*s\n", (int)strcspn(at, " "), at);
}

static tw_aten_row find_row(tw_graph *graph, tw_table *rows, const char *full_name) {
    size_t length = 0;
    const char *name = short_name(full_name, "aten.", &length);
    if (!name) name = short_name(full_name, "prims.", &length);
    if (!name) name = short_name(full_name, "", &length);
    const tw_aten_row *row = *tw_table_named(&graph->arena, rows, name, length);
    if (row) return *row;

    name = short_name(full_name, "tensorweld.", &length);
    const tw_op *op = name ? tw_op_find(name, strcspn(name, ".")) : NULL;
    return op && (op->traits & TW_TRAIT_FUSED) ? (tw_aten_row){"", translate_own, op->code}
                                               : (tw_aten_row){0};
}

static bool gives_declared_types(const tw_node *node, tw_value *const *results) {
    for (int i = 0; i < node->result_count; i++) {
        const tw_value *declared = &node->results[i];
        if (results[i] ? !tw_same_type(&results[i]->type, &declared->type) : declared->uses != NULL)
            return false;
    }
    return true;
}

static bool translate(tw_graph *graph, tw_node *node, tw_aten_row row) {
    tw_error refusal;
    tw_builder builder = tw_builder_at(graph, node, &refusal);
    tw_aten_call call = {&builder, node, &node->results[0].type, row.variant,
                         TW_NEW(&graph->arena, tw_value *, node->result_count)};
    call.results[0] = row.translate(&call);
    if (tw_failed(&refusal) || !gives_declared_types(node, call.results)) {
        tw_builder_undo(&builder);
        return false;
    }
    for (const tw_node *added = builder.start; added && added != node; added = added->next)
        if ((added->op->traits & (TW_TRAIT_FUSED | TW_TRAIT_COLLECTIVE)) == TW_TRAIT_FUSED &&
            (row.translate != translate_own || added->op->family == TW_FAMILY_RECURRENCE))
            graph->formed[added->op->code]++;
    for (int i = 0; i < node->result_count; i++)
        if (call.results[i]) tw_value_replace(&node->results[i], call.results[i]);
    tw_graph_remove(graph, node);
    return true;
}

bool tw_import_aten(tw_graph *graph) {
    bool changed = false;
    tw_table rows = {0};
    index_rows(&graph->arena, &rows);
    TW_FOR_NODES (node, graph) {
        tw_node_fetch(node->next);
        if (!node->foreign) continue;
        tw_aten_row row = find_row(graph, &rows, node->foreign->name);
        if (row.translate && node->result_count > 0) changed |= translate(graph, node, row);
    }
    tw_graph_prune_all(graph);
    return changed;
}
