/* einsum of one or two tensors, and products with a vector, as permutations and a matmul. */
#include "import/call.h"

/* A tensor with a letter for each axis. Digits stand for those of an ellipsis, from the last. */
typedef struct term {
    tw_value *value;
    char axes[TW_MAX_RANK + 1];
} term;

static bool read_axes(const char *text, size_t length, int rank, char *axes) {
    int letters = 0, count = 0;
    for (size_t i = 0; i < length; i++)
        letters += text[i] != '.' && text[i] != ' ';
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '.' && i + 2 < length && text[i + 2] == '.' && letters <= rank) {
            for (; letters < rank; letters++)
                axes[count++] = (char)('0' + rank - letters - 1);
            i += 2;
        } else if (text[i] != ' ') {
            if (letters > rank || text[i] < 'A' || strchr(axes, text[i])) return false;
            axes[count++] = text[i];
        }
    }
    return count == rank;
}

static tw_size size_of(const term *t, char axis) {
    return t->value->type.dims[strchr(t->axes, axis) - t->axes];
}

/* Sums over the axes that neither of the two lists has. */
static void sum_lone_axes(const tw_aten_call *call, term *t, const char *first,
                          const char *second) {
    for (int i = (int)strlen(t->axes) - 1; i >= 0 && !tw_failed(call->builder->error); i--) {
        if (strchr(first, t->axes[i]) || strchr(second, t->axes[i])) continue;
        tw_type rest = t->value->type;
        memmove(&rest.dims[i], &rest.dims[i + 1], (size_t)(--rest.rank - i) * sizeof(tw_size));
        memmove(&t->axes[i], &t->axes[i + 1], strlen(&t->axes[i]));
        t->value = tw_emit(call->builder, TW_OP_SUM, TW_TENSOR(t->value), TW_INT(i));
        t->value = tw_emit_reshape(call->builder, t->value, &rest);
    }
}

static tw_value *arranged(const tw_aten_call *call, const term *t, const char *axes) {
    tw_arg order[TW_MAX_RANK];
    int rank = (int)strlen(axes);
    for (int i = 0; i < rank; i++) {
        const char *found = strchr(t->axes, axes[i]);
        if (!found) return tw_aten_refuse(call);
        order[i] = TW_INT(found - t->axes);
    }
    return tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(t->value), TW_LIST(order, rank));
}

/* The term as a stack of matrices, each of whose three axes joins a group of its own. */
static tw_arg stacked(const tw_aten_call *call, const term *t, const char *const groups[3]) {
    char order[TW_MAX_RANK + 1];
    tw_text text = tw_text_over(order, sizeof order);
    tw_type shape = {.rank = 3};
    for (int i = 0; i < 3; i++) {
        tw_text_add(&text, groups[i]);
        shape.dims[i] = tw_size_of(1);
        for (const char *axis = groups[i]; *axis; axis++)
            shape.dims[i] = tw_aten_apply(call, TW_SIZE_MUL, shape.dims[i], size_of(t, *axis));
    }
    return TW_TENSOR(tw_emit_reshape(call->builder, arranged(call, t, order), &shape));
}

static tw_value *contract(const tw_aten_call *call, term a, term b, const char *out) {
    enum { STACK, ROWS, COLUMNS, SUMMED, GROUPS };
    sum_lone_axes(call, &a, b.axes, out);
    sum_lone_axes(call, &b, a.axes, out);
    if (tw_failed(call->builder->error)) return a.value;
    char groups[GROUPS][TW_MAX_RANK + 1] = {0};
    for (const char *axis = a.axes; *axis; axis++) {
        char *group = groups[!strchr(b.axes, *axis) ? ROWS : strchr(out, *axis) ? STACK : SUMMED];
        group[strlen(group)] = *axis;
        if (group != groups[ROWS] && !tw_size_equal(size_of(&a, *axis), size_of(&b, *axis)))
            return tw_aten_refuse(call);
    }
    for (const char *axis = b.axes; *axis; axis++)
        if (!strchr(a.axes, *axis)) groups[COLUMNS][strlen(groups[COLUMNS])] = *axis;

    term product = {0};
    tw_type shape = {0};
    for (int i = STACK; i < SUMMED; i++) {
        for (const char *axis = groups[i]; *axis; axis++) {
            product.axes[shape.rank] = *axis;
            shape.dims[shape.rank++] = size_of(i == COLUMNS ? &b : &a, *axis);
        }
    }
    tw_arg left = stacked(call, &a, (const char *[]){groups[STACK], groups[ROWS], groups[SUMMED]});
    tw_arg right =
        stacked(call, &b, (const char *[]){groups[STACK], groups[SUMMED], groups[COLUMNS]});
    product.value =
        tw_emit_reshape(call->builder, tw_emit(call->builder, TW_OP_MATMUL, left, right), &shape);
    return arranged(call, &product, out);
}

tw_value *tw_aten_einsum(const tw_aten_call *call, const char *equation, tw_arg operands) {
    const char *arrow = strstr(equation, "->"), *at = equation;
    term terms[2] = {0};
    char out[TW_MAX_RANK + 1] = "";
    if (!arrow || operands.count < 1 || operands.count > 2 ||
        !read_axes(arrow + 2, strlen(arrow + 2), call->out->rank, out))
        return tw_aten_refuse(call);
    for (int i = 0; i < operands.count; i++) {
        size_t length = strcspn(at, ",-");
        terms[i].value = tw_arg_value(operands.items[i]);
        if (!terms[i].value || at > arrow ||
            !read_axes(at, length, terms[i].value->type.rank, terms[i].axes))
            return tw_aten_refuse(call);
        at += length + 1;
    }
    if (operands.count == 2) return contract(call, terms[0], terms[1], out);
    sum_lone_axes(call, terms, out, "");
    return arranged(call, terms, out);
}
