#include "cost/sizes.h"

#include <inttypes.h>

static int64_t value_of(tw_size size, const int64_t *symbols) {
    int64_t value;
    return tw_size_evaluate(size, symbols, &value) ? value : -1;
}

static int find_named(const tw_graph *graph, const char *name) {
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        if (!strcmp(graph->sizes.symbols.items[i].name, name)) return i;
    return -1;
}

static const tw_node *find_node(const tw_graph *graph, tw_opcode code) {
    TW_FOR_NODES (node, graph) {
        if (tw_node_is(node, code)) return node;
    }
    return NULL;
}

/* An input that is scattered into and stored, or that new rows are joined to. */
static void find_cache(const tw_graph *graph, tw_symbol_roles *roles) {
    TW_FOR_NODES (node, graph) {
        if (!tw_node_is(node, TW_OP_SCATTER) && !tw_node_is(node, TW_OP_CAT)) continue;
        const tw_value *input = tw_value_base(tw_operand(node, 0));
        roles->cache_grows = tw_node_is(node, TW_OP_CAT);
        if (input->node->op->family != TW_FAMILY_EDGE ||
            (roles->cache_grows ? input->type.rank != 4 || !tw_node_is(input->node, TW_OP_INPUT)
                                : !tw_input_store(input)))
            continue;
        roles->has_cache = true;
        roles->cache_length =
            tw_dim(&tw_operand(node, 0)->type, (int)tw_node_arg(node, "axis").size.constant);
        roles->capacity = tw_size_symbol(roles->cache_length);
        return;
    }
}

/* Of the symbols that the token count grows with, the last counts a sequence's tokens, and the one
 * before it the sequences. */
static void find_factors(tw_graph *graph, tw_symbol_roles *roles) {
    const int count = graph->sizes.symbols.count;
    int64_t *symbols = TW_NEW(&graph->arena, int64_t, count);
    for (int i = 0; i < count; i++)
        symbols[i] = 1;
    const int64_t least = value_of(roles->token_count, symbols);
    for (int i = 0; i < count; i++) {
        symbols[i] = 2;
        if (value_of(roles->token_count, symbols) > least) {
            roles->batch = roles->tokens;
            roles->tokens = i;
        }
        symbols[i] = 1;
    }
    if (roles->tokens >= 0 && roles->batch == find_named(graph, "tokens") && roles->batch >= 0) {
        roles->batch = roles->tokens;
        roles->tokens = find_named(graph, "tokens");
    }
}

tw_symbol_roles tw_find_roles(tw_graph *graph, tw_size token_count) {
    tw_symbol_roles roles = {.batch = -1, .tokens = -1, .capacity = -1, .token_count = token_count};
    const tw_node *attention = find_node(graph, TW_OP_ATTENTION);
    find_factors(graph, &roles);
    find_cache(graph, &roles);
    roles.has_sequences = attention != NULL;
    roles.sequences = attention ? tw_operand(attention, 0)->type.dims[0] : tw_size_of(1);
    const bool is_batch = roles.tokens == tw_size_symbol(roles.sequences) ||
                          roles.tokens == find_named(graph, "batch");
    if (roles.batch < 0 && is_batch) {
        roles.batch = roles.tokens;
        roles.tokens = -1;
    }
    if (roles.batch >= 0) roles.sequences = graph->sizes.symbols.items[roles.batch].size;
    return roles;
}

static bool refuse(tw_error *error, const char *what, int64_t has, int64_t wanted) {
    return tw_fail(error, TW_ERROR_OPTION,
                   "the graph's %s is fixed at %" PRId64 ", and cannot be %" PRId64
                   ": export it with that size symbolic",
                   what, has, wanted);
}

/* Without attention, rows are rows, whichever sequence they are of. */
static bool apply_tokens(const tw_symbol_roles *roles, tw_step_sizes *sizes, int64_t *symbols,
                         tw_error *error) {
    if (sizes->batch && roles->batch >= 0) symbols[roles->batch] = sizes->batch;
    const int64_t sequences = value_of(roles->sequences, symbols);
    const bool is_flat = !roles->has_sequences && !roles->has_cache && roles->batch < 0;
    if (!sizes->batch) sizes->batch = sequences;
    if (sizes->batch != sequences && !is_flat)
        return refuse(error, "batch", sequences, sizes->batch);
    if (sizes->batch < 1) return tw_fail(error, TW_ERROR_OPTION, "the step has no sequences");

    const int64_t wanted = sizes->batch * sizes->tokens;
    if (wanted && roles->tokens >= 0) {
        symbols[roles->tokens] = 1;
        const int64_t unit = value_of(roles->token_count, symbols);
        symbols[roles->tokens] = unit > 0 && wanted > unit ? wanted / unit : 1;
    }
    const int64_t count = value_of(roles->token_count, symbols);
    if (count < 1) return tw_fail(error, TW_ERROR_OPTION, "the step has no tokens");
    if (wanted ? count != wanted : count % sizes->batch != 0)
        return refuse(error, "count of tokens", count, wanted ? wanted : sizes->batch);
    sizes->tokens = count / sizes->batch;
    return true;
}

bool tw_apply_sizes(const tw_symbol_roles *roles, bool keeps_capacity, tw_step_sizes *sizes,
                    int64_t *symbols, tw_error *error) {
    if (!apply_tokens(roles, sizes, symbols, error)) return false;
    if (!roles->has_cache)
        return sizes->context == 0 ||
               tw_fail(error, TW_ERROR_OPTION, "the graph has no KV cache to hold a context");
    const int64_t needed = sizes->context + (roles->cache_grows ? 0 : sizes->tokens);
    if (roles->capacity >= 0 && !keeps_capacity) symbols[roles->capacity] = needed;
    const int64_t length = value_of(roles->cache_length, symbols);
    if (roles->cache_grows && sizes->context == 0) sizes->context = length;
    if (roles->cache_grows)
        return sizes->context == length || refuse(error, "context", length, sizes->context);
    return needed <= length ||
           tw_fail(error, TW_ERROR_OPTION,
                   "a capacity of %" PRId64 " cannot hold %" PRId64 " tokens after %" PRId64,
                   length, sizes->tokens, sizes->context);
}
