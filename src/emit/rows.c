/* Finding the rows. Each result has some last axes within a row, and the same axes before those. An
 * input must be read in the result's own row, or be one row for all. */
#include "emit/variant.h"

static const uint32_t ROW_BITS = (1U << TW_MAX_RANK) - 1;

/* Loops */

static bool is_reduction_by_column(tw_sym_term *term, void *context) {
    (void)context;
    return term->kind == TW_TERM_REDUCE && (term->variables >> TW_BIT_COLUMN & 1);
}

static bool is_group_of(tw_sym_term *term, void *column) {
    return term->kind == TW_TERM_QUOTIENT && term->args[0] == column && !term->args[1]->variables;
}

static void set_loops(tw_path *path, tw_kernel_result *result, tw_sym_term *groups,
                      tw_sym_term *columns) {
    tw_sym_term *zero = tw_integer(path, 0);
    const bool has_groups = !tw_term_is(tw_settled(path, groups), 1),
               has_columns = !tw_term_is(tw_settled(path, columns), 1);
    result->group = has_groups ? tw_index(path, TW_BIT_GROUP, groups) : NULL;
    result->column = has_columns ? tw_index(path, TW_BIT_COLUMN, columns) : NULL;
    tw_sym_term *group = has_groups ? result->group : zero,
                *column = has_columns ? result->column : zero;
    result->offset = tw_plus(path, tw_times(path, group, columns), column);

    tw_position position = {{result->inner == 1 ? result->offset : column, group}, zero};
    for (int axis = result->inner; axis < TW_MAX_RANK; axis++)
        position.at[axis] = tw_index(path, axis - result->inner, NULL);
    result->element = tw_element_at(path, result->tensor, position);
}

/* A reduction that depends on the column is over a group, which then gets a loop of its own. */
static void find_loops(tw_path *path, tw_kernel_result *result) {
    tw_sym_term *one = tw_integer(path, 1), *const *dims = result->tensor->shape.dims;
    set_loops(path, result, result->inner == 2 ? dims[1] : one, result->inner ? dims[0] : one);
    tw_sym_term *reduction = tw_find_term(path, result->element, is_reduction_by_column, NULL);
    if (!reduction || result->inner != 1) return;
    const tw_sym_term *group = tw_find_term(path, reduction, is_group_of, result->column);
    tw_sym_term *size = group ? group->args[1] : one;
    const bool is_whole = tw_term_is(tw_modulo(path, dims[0], size), 0);
    set_loops(
        path, result,
        tw_over(path, is_whole ? dims[0] : tw_offset(path, tw_plus(path, dims[0], size), -1), size),
        size);
}

/* Inputs */

tw_kernel_input *tw_input_of(tw_variant_source *v, const tw_sym_term *term) {
    for (int i = 0; i < v->inputs.count; i++)
        if (v->inputs.items[i].tensor == term->owner) return &v->inputs.items[i];
    return NULL;
}

static bool is_read_of(tw_sym_term *term, void *input) {
    return term->kind == TW_TERM_READ &&
           term->args[TW_READ_TENSOR] == ((tw_kernel_input *)input)->tensor->identity;
}

bool tw_reads(tw_path *path, tw_sym_term *element, const tw_kernel_input *input) {
    return tw_find_term(path, element, is_read_of, (void *)input) != NULL;
}

typedef struct survey {
    tw_path *path;
    tw_kernel_input *input;
} survey;

static bool strays(tw_sym_term *read, void *context) {
    const survey *s = context;
    if (!is_read_of(read, s->input)) return false;
    s->input->is_read = true;
    s->input->has_rows |= (read->variables & ROW_BITS) != 0;
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        const tw_sym_term *at = read->args[TW_READ_AT + axis],
                          *index = at->kind == TW_TERM_PICK ? at->args[0] : at;
        const bool is_own = index->kind == TW_TERM_INDEX && index->code == axis - s->input->inner;
        if (axis < s->input->inner
                ? at->variables & ROW_BITS
                : !is_own &&
                      !tw_term_is(tw_settled(s->path, s->input->tensor->shape.dims[axis]), 1))
            return true;
    }
    return false;
}

static bool fit_input(tw_variant_source *v, tw_kernel_input *input) {
    for (input->inner = 0; input->inner <= TW_MOST_INNER_AXES; input->inner++) {
        bool fits = true;
        input->is_read = input->has_rows = false;
        for (int i = 0; fits && i < v->result_count; i++)
            fits = !tw_find_term(v->path, v->results[i].element, strays, &(survey){v->path, input});
        if (fits) return true;
    }
    return false;
}

/* Whether it is what the inputs' sizes along that axis of the rows broadcast to. */
static bool is_row_size(tw_variant_source *v, const tw_sym_term *size, int axis) {
    for (int i = 0; size->kind == TW_TERM_BROADCAST && i < size->count; i++)
        if (!is_row_size(v, size->args[i], axis)) return false;
    if (size->kind == TW_TERM_BROADCAST || tw_term_is(size, 1)) return true;
    const tw_kernel_input *owner = size->kind == TW_TERM_SIZE ? tw_input_of(v, size) : NULL;
    return owner && owner->has_rows && -1 - size->code == owner->inner + axis;
}

static bool has_rows(tw_variant_source *v) {
    bool any = false;
    for (int i = 0; i < v->inputs.count; i++) {
        if (!fit_input(v, &v->inputs.items[i])) return false;
        any |= v->inputs.items[i].has_rows;
    }
    for (const tw_kernel_result *result = v->results; result < v->results + v->result_count;
         result++)
        for (int axis = result->inner; axis < TW_MAX_RANK; axis++)
            if (!is_row_size(v, tw_settled(v->path, result->tensor->shape.dims[axis]),
                             axis - result->inner))
                return false;
    return any;
}

/* Tries each number of inner axes for this result and the later ones, the likeliest first. */
static bool search(tw_variant_source *v, int next) {
    static const int INNER[] = {1, 2, 0};
    if (next == v->result_count || next == TW_MAX_RESULTS) return has_rows(v);
    for (int i = 0; i < TW_COUNT_OF(INNER); i++) {
        v->results[next].inner = INNER[i];
        find_loops(v->path, &v->results[next]);
        if (search(v, next + 1)) return true;
    }
    return false;
}

void tw_find_rows(tw_variant_source *v) {
    if (!search(v, 0)) tw_give_up(v->path, "it does not work on each row alone");
}
