/* The host's nodes and the new ones are items of one graph, in which a replaced original leads to
 * its replacement. What its roots need is kept, and put in an order as near the host's as can be.
 */
#include "passes/edits.h"

#include "ir/json.h"

enum { DEEPEST_HOIST = 2000 };

typedef struct item item;

/* An original value, or a result of a new item. */
typedef struct ref {
    item *item; /* NULL for an original */
    int index;  /* the result's, or the original's id */
} ref;

/* The writes around the time in which some tensors hold what they are read for. */
typedef struct window {
    const tw_node *opens, *closes;
} window;

struct item {
    const tw_node *node;
    const tw_node *blamed; /* the wanted node that a new item is, or serves; NULL for an original */
    ref *operands;
    int operand_count;
    window reads;
    bool is_wanted, needed, placing, placed;
    int before, step;
    item *next_here; /* another wanted item that belongs at the same position */
};

typedef struct tw_planner {
    const tw_host_graph *host;
    tw_graph *graph;
    tw_edit_plan plan;
    item *own;         /* the originals, by position */
    item **wanted;     /* by position, where their spans end */
    item **made;       /* by the id of a node's first result */
    ref *replacements; /* by original id */
    TW_VECTOR(item *) steps;
} planner;

static void object(planner *p, const tw_node *node, const char *format, ...) TW_PRINTF(3);

static void object(planner *p, const tw_node *node, const char *format, ...) {
    enum { LONGEST = 400 };
    tw_text reason = tw_text_over(TW_NEW(&p->graph->arena, char, LONGEST), LONGEST);
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf(&reason, format, arguments);
    va_end(arguments);
    TW_PUSH(&p->graph->arena, p->plan.objections, ((tw_objection){node, reason.data}));
}

/* Writes in place */

static int position_of(const tw_node *node) {
    return node->provenance.position;
}

static window window_of(const planner *p, ref read) {
    if (read.item) return read.item->is_wanted ? (window){0} : read.item->reads;
    const tw_host_value *original = &p->host->values[read.index];
    const tw_node *producer = p->host->nodes[original->producer].node;
    return (window){tw_is_write(producer) ? producer : NULL, original->overwritten};
}

static void intersect(window *all, window one) {
    if (one.opens && (!all->opens || position_of(one.opens) > position_of(all->opens)))
        all->opens = one.opens;
    if (one.closes && (!all->closes || position_of(one.closes) < position_of(all->closes)))
        all->closes = one.closes;
}

static void object_to_write(planner *p, const tw_node *blamed, const tw_node *write) {
    object(p, blamed, "%s writes in place to an operand, %s, between the operators that would fuse",
           tw_writer_name(write), tw_show_type(&write->results->type).text);
}

/* New items */

static item *new_item(planner *p, const tw_node *node, const tw_node *blamed) {
    item *made = TW_NEW(&p->graph->arena, item, 1);
    *made = (item){node, blamed, .operands = TW_NEW(&p->graph->arena, ref, node->operand_count),
                   .operand_count = node->operand_count};
    return made;
}

static void set_operand(const planner *p, item *user, int index, ref operand) {
    user->operands[index] = operand;
    intersect(&user->reads, window_of(p, operand));
}

/* These nodes only carry an operator and its settings: their items say what they read. */
static const tw_node *helper_node(planner *p, const tw_node *blamed, tw_opcode code, tw_arg first,
                                  tw_arg second, const tw_type *type) {
    tw_node *node = tw_graph_insert(p->graph, p->graph->last, &TW_OPS[code],
                                    (tw_arg[]){first, second}, 2, type, 1);
    node->provenance.position = position_of(blamed);
    return node;
}

static ref follow(planner *p, const tw_way *way, const tw_node *blamed) {
    const tw_node *view = way->view;
    if (!view) return (ref){NULL, way->original};
    const tw_type *type = &tw_operand(view, 0)->type;
    tw_arg undoing = tw_arg_sizes(&p->graph->arena, type->dims, type->rank);
    for (int axis = 0; tw_node_is(view, TW_OP_PERMUTE) && axis < type->rank; axis++)
        undoing.items[view->args[1].items[axis].size.constant] = TW_INT(axis);
    item *made = new_item(
        p, helper_node(p, blamed, view->op->code, TW_TENSOR(view->results), undoing, type), blamed);
    set_operand(p, made, 0, follow(p, way->outer, blamed));
    return (ref){made, 0};
}

static const tw_host_slice *slice_at(const tw_host_slice *slices, tw_size start) {
    const tw_host_slice *best = NULL;
    for (; slices; slices = slices->next) {
        const tw_node *slice = slices->slice;
        if (tw_size_is(tw_node_arg(slice, "axis").size, -1) &&
            tw_size_is(tw_node_arg(slice, "step").size, 1) &&
            tw_size_equal(tw_node_arg(slice, "start").size, start) &&
            !tw_size_is(tw_node_arg(slice, "length").size, 0) &&
            (!best || best->way->view || !slices->way->view))
            best = slices;
    }
    return best;
}

/* Columns of merged projections are the projections' results, concatenated. Else NULL. */
static item *concatenate_slices(planner *p, const tw_value *value, const tw_node *blamed) {
    enum { MOST_SLICES = 64 };
    const tw_node *node = value->node;
    const bool is_part = tw_node_is(node, TW_OP_SLICE) && tw_size_is(node->args[1].size, -1) &&
                         tw_size_is(tw_node_arg(node, "step").size, 1);
    const tw_value *whole = is_part ? tw_current(tw_operand(node, 0)) : value;
    const tw_fate *fate = &p->host->fates[whole->id];
    if (!fate->slices || fate->way || tw_is_wanted(p->host, whole->node)) return NULL;

    tw_sizes *sizes = &p->graph->sizes;
    tw_size at = is_part ? tw_node_arg(node, "start").size : tw_size_of(0);
    const tw_size end = tw_size_apply(sizes, TW_SIZE_ADD, at, tw_dim(&value->type, -1));
    const tw_way *ways[MOST_SLICES];
    tw_arg parts[MOST_SLICES];
    int count = 0;
    for (; !tw_size_equal(at, end); count++) {
        const tw_host_slice *found = slice_at(fate->slices, at);
        if (!found || count == MOST_SLICES) return NULL;
        ways[count] = found->way;
        parts[count] = TW_TENSOR(found->slice->results);
        at = tw_size_apply(sizes, TW_SIZE_ADD, at, tw_node_arg(found->slice, "length").size);
    }
    if (count == 0) return NULL;
    item *made = new_item(
        p, helper_node(p, blamed, TW_OP_CAT, TW_LIST(parts, count), TW_INT(-1), &value->type),
        blamed);
    for (int i = 0; i < count; i++)
        set_operand(p, made, i, follow(p, ways[i], blamed));
    return made;
}

/* A user's replacement goes back in its own words, where nothing has changed it since its import.
 */
static const tw_value *as_written(const tw_value *value) {
    const tw_node *call = value->node->provenance.call;
    for (int i = 0; call && call->provenance.by_user && i < call->result_count; i++)
        if (tw_current(&call->results[i]) == value) return &call->results[i];
    return value;
}

static ref find(planner *p, const tw_value *value, const tw_node *blamed, bool replacing);

static ref make(planner *p, const tw_value *value, const tw_node *blamed, bool replacing) {
    const bool wanted = tw_is_wanted(p->host, value->node);
    if (wanted) blamed = value->node;
    value = as_written(value);
    const tw_node *node = value->node;
    item **slot = &p->made[node->results->id];
    if (!*slot) {
        *slot = new_item(p, node, blamed);
        (*slot)->is_wanted = wanted;
        for (int i = 0; i < node->operand_count; i++)
            set_operand(p, *slot, i, find(p, tw_operand(node, i), blamed, replacing && !wanted));
    }
    return (ref){*slot, (int)(value - node->results)};
}

/* The last equal original before the fusion is what its nodes read, copies and views included. */
static const tw_way *last_original(const planner *p, const tw_fate *fate, const tw_node *blamed) {
    for (const tw_way *way = fate->equals; way; way = way->outer) {
        const tw_host_value *original = &p->host->values[way->original];
        const tw_node *end = original->overwritten;
        if (original->producer < blamed->provenance.last &&
            (!end || position_of(end) > blamed->provenance.last))
            return way;
    }
    return NULL;
}

/* While `replacing`, an original that is itself made from the replacement is of no use. */
static ref find(planner *p, const tw_value *value, const tw_node *blamed, bool replacing) {
    value = tw_current(value);
    const tw_node *node = value->node;
    const tw_fate *fate = &p->host->fates[value->id];
    const tw_way *read = replacing && fate->reached ? NULL : last_original(p, fate, blamed);
    if (read) return follow(p, read, blamed);
    if (tw_is_wanted(p->host, node) || (replacing && fate->reached))
        return make(p, value, blamed, replacing);
    if (fate->way && !fate->way->view) return follow(p, fate->way, blamed);
    if (fate->replaces_original) return make(p, value, blamed, true);
    item *concatenated = concatenate_slices(p, value, blamed);
    if (concatenated) return (ref){concatenated, 0};
    if (fate->way && !tw_is_view(node)) return follow(p, fate->way, blamed);
    return make(p, value, blamed, false);
}

/* In the graph's order, so that the recursion finds most operands made. */
static void make_items(planner *p) {
    const tw_host_graph *host = p->host;
    for (const tw_node *node = p->graph->first; node != p->graph->last; node = node->next) {
        if (node->result_count == 0 || !tw_is_wanted(host, node)) continue;
        const tw_node *call = node->provenance.call;
        if (call && call->provenance.by_user && as_written(node->results) == node->results)
            continue;
        item *made = make(p, node->results, node, false).item;
        item **last = &p->wanted[node->provenance.last];
        while (*last && *last != made)
            last = &(*last)->next_here;
        *last = made;
    }
    for (int id = 0; id < host->value_count; id++) {
        const tw_host_value *original = &host->values[id];
        if (!original->replaced) continue;
        const tw_value *cause = original->reached ? original->reached : original->edited;
        p->replacements[id] = find(p, original->value, cause->node, true);
    }
    for (int i = 0; i < host->node_count; i++)
        p->own[i] = (item){host->nodes[i].node, .operand_count = host->nodes[i].operand_count};
}

/* What is needed, and in which order */

static item *producer_of(const planner *p, const item *user, int index) {
    ref read = user->blamed ? user->operands[index]
                            : (ref){NULL, p->host->nodes[user - p->own].operands[index]};
    if (!read.item && p->host->values[read.index].replaced) read = p->replacements[read.index];
    return read.item ? read.item : &p->own[p->host->values[read.index].producer];
}

static void mark_needed(planner *p) {
    TW_VECTOR(item *) pending = {0};
    for (int i = 0; i < p->host->node_count; i++) {
        p->own[i].needed = p->host->nodes[i].is_root;
        if (p->own[i].needed) TW_PUSH(&p->graph->arena, pending, &p->own[i]);
    }
    while (pending.count > 0) {
        const item *user = pending.items[--pending.count];
        for (int i = 0; i < user->operand_count; i++) {
            item *producer = producer_of(p, user, i);
            if (!producer->needed) TW_PUSH(&p->graph->arena, pending, producer);
            producer->needed = true;
        }
    }
}

static void check_new(planner *p, const item *made, int position) {
    const tw_provenance *span = &made->blamed->provenance;
    const window reads = made->reads;
    if (reads.closes &&
        position_of(reads.closes) <= (position > span->last ? position : span->last))
        object_to_write(p, made->blamed, reads.closes);
    else if (reads.opens && position_of(reads.opens) > span->first)
        object_to_write(p, made->blamed, reads.opens);
    else if (tw_is_unspelled(p->host, made->node))
        object(p, made->blamed, "it needs %s, which the dialect cannot spell",
               made->node->op->name);
}

static bool can_hoist(planner *p, const tw_node *node, const tw_node *blamed) {
    if (tw_is_write(node))
        object_to_write(p, blamed, node);
    else if (node->foreign && node->foreign->ordered)
        object(p, blamed, "it would move %s, which has an effect", tw_node_name(node));
    else if (node->op->family != TW_FAMILY_EDGE && !tw_same_stream(node, blamed))
        object(p, blamed, "it would move %s, which is on another stream", tw_node_name(node));
    else
        return true;
    return false;
}

/* Puts an item, after all that it reads, before the original at `position`. */
static void place(planner *p, item *it, int position, const tw_node *blamed, int depth) {
    if (it->placed) return;
    if (it->blamed) blamed = it->blamed;
    if (it->placing || depth > DEEPEST_HOIST) {
        object(p, blamed, "an operand is computed from one of its results, which would be a cycle");
        return;
    }
    const bool moves = !it->blamed && it - p->own != position;
    if (moves && !can_hoist(p, it->node, blamed)) return;
    if (it->blamed) check_new(p, it, position);
    it->placing = true;
    for (int i = 0; i < it->operand_count; i++)
        place(p, producer_of(p, it, i), position, blamed, depth + 1);
    it->placed = true;
    it->before = position;
    if (it->blamed || moves) it->step = TW_PUSH(&p->graph->arena, p->steps, it);
}

tw_edit_plan tw_plan_edits(const tw_host_graph *host) {
    tw_arena *arena = &host->graph->arena;
    planner *p = TW_NEW(arena, planner, 1);
    *p = (planner){host, host->graph, {.planner = p}, .own = TW_NEW(arena, item, host->node_count)};
    p->wanted = TW_NEW(arena, item *, host->node_count);
    p->made = TW_NEW(arena, item *, host->graph->value_count);
    p->replacements = TW_NEW(arena, ref, host->value_count);
    make_items(p);
    mark_needed(p);
    for (int position = 0; position < host->node_count; position++) {
        for (item *made = p->wanted[position]; made; made = made->next_here)
            if (made->needed) place(p, made, position, made->blamed, 0);
        item *own = &p->own[position];
        if (own->needed) place(p, own, position, own->node, 0);
    }
    return p->plan;
}

/* Printing */

static void print_ref(tw_text *text, const planner *p, ref read) {
    if (read.item) {
        tw_text_printf(text, "{\"step\": %d, \"result\": %d}", read.item->step, read.index);
        return;
    }
    tw_text_add(text, "{\"tensor\": ");
    tw_json_string(text, p->host->values[read.index].value->name);
    tw_text_add(text, "}");
}

typedef struct cursor {
    const planner *planner;
    const ref *next;
} cursor;

static void print_operand(tw_text *text, const tw_value *value, void *context) {
    (void)value;
    cursor *at = context;
    print_ref(text, at->planner, *at->next++);
}

static void print_step(tw_text *text, const planner *p, const item *step) {
    const tw_node *node = step->node;
    tw_text_printf(text, "{\"before\": %d, \"%s\": %d", step->before, step->blamed ? "for" : "move",
                   position_of(node));
    if (step->blamed) {
        tw_text_printf(text, ", \"operator\": \"%s\", \"arguments\": ", tw_node_name(node));
        tw_json_args(text, node, print_operand, &(cursor){p, step->operands});
        tw_text_add(text, ", \"results\": [");
        for (int i = 0; i < node->result_count; i++) {
            tw_text_add(text, i ? ", {" : "{");
            tw_json_type(text, &node->results[i].type);
            tw_text_add(text, "}");
        }
        tw_text_add(text, "]");
        if (node->foreign && (node->foreign->takes_strides || node->foreign->call >= 0))
            tw_text_add(text, ", \"strided\": true");
    }
    tw_text_add(text, "}");
}

void tw_print_edits(tw_text *text, const tw_edit_plan *plan) {
    const planner *p = plan->planner;
    tw_text_add(text, "\"steps\": [");
    for (int i = 0; i < p->steps.count; i++) {
        tw_text_add(text, i ? ",\n" : "");
        print_step(text, p, p->steps.items[i]);
    }
    tw_text_add(text, "], \"replacements\": [");
    for (int id = 0, printed = 0; id < p->host->value_count; id++) {
        const ref made = p->replacements[id];
        if (!p->host->values[id].replaced || (made.item && !made.item->placed)) continue;
        tw_text_add(text, printed++ ? ",\n[" : "[");
        print_ref(text, p, (ref){NULL, id});
        tw_text_add(text, ", ");
        print_ref(text, p, made);
        tw_text_add(text, "]");
    }
    tw_text_add(text, "]");
}
