#include "ir/json.h"

#include <math.h>

void tw_json_string(tw_text *text, const char *string) {
    if (string)
        tw_text_add_quoted(text, string);
    else
        tw_text_add(text, "null");
}

static void write_size(tw_text *text, tw_size size) {
    tw_text_add(text, tw_size_is_constant(size) ? "" : "{\"size\": \"");
    tw_size_print(text, size);
    tw_text_add(text, tw_size_is_constant(size) ? "" : "\"}");
}

void tw_json_arg(tw_text *text, tw_arg arg, tw_tensor_writer *write_tensor, void *context) {
    switch (arg.kind) {
    case TW_ARG_MISSING:
    case TW_ARG_NONE: tw_text_add(text, "null"); break;
    case TW_ARG_TENSOR: write_tensor(text, arg.value, context); break;
    case TW_ARG_SIZE: write_size(text, arg.size); break;
    case TW_ARG_BOOL:
    case TW_ARG_STRING: tw_arg_print(text, arg, NULL); break;
    case TW_ARG_DTYPE: tw_text_printf(text, "{\"dtype\": \"%s\"}", tw_dtype_name(arg.dtype)); break;
    case TW_ARG_FLOAT:
        tw_text_add(text, isfinite(arg.number) ? "" : "{\"float\": \"");
        tw_text_add_float(text, arg.number);
        tw_text_add(text, isfinite(arg.number) ? "" : "\"}");
        break;
    case TW_ARG_LIST:
        tw_text_add(text, "[");
        for (int i = 0; i < arg.count; i++) {
            tw_text_add(text, i ? ", " : "");
            tw_json_arg(text, arg.items[i], write_tensor, context);
        }
        tw_text_add(text, "]");
        break;
    }
}

void tw_json_type(tw_text *text, const tw_type *type) {
    tw_text_add(text, "\"dtype\": \"");
    tw_text_add(text, tw_dtype_name(type->dtype));
    tw_text_add(text, "\", \"shape\": [");
    for (int axis = 0; axis < type->rank; axis++) {
        tw_text_add(text, axis ? ", " : "");
        write_size(text, type->dims[axis]);
    }
    tw_text_add(text, "]");
}

void tw_json_args(tw_text *text, const tw_node *node, tw_tensor_writer *write_tensor,
                  void *context) {
    tw_text_add(text, "[");
    for (int i = 0; i < node->arg_count; i++) {
        tw_text_add(text, i ? ", [" : "[");
        tw_json_string(text, node->foreign ? node->foreign->keywords[i] : node->op->params[i].name);
        tw_text_add(text, ", ");
        tw_json_arg(text, node->args[i], write_tensor, context);
        tw_text_add(text, "]");
    }
    tw_text_add(text, "]");
}

char *tw_arena_text(tw_arena *arena, void (*write)(tw_text *text, void *context), void *context) {
    for (size_t capacity = 512;; capacity *= 4) {
        tw_text text = tw_text_over(TW_NEW(arena, char, capacity), capacity);
        write(&text, context);
        if (text.length + 1 < capacity) return text.data;
    }
}

static void write_operand(tw_text *text, const tw_value *value, void *count) {
    (void)value;
    tw_text_printf(text, "{\"operand\": %d}", (*(int *)count)++);
}

static void write_call(tw_text *text, void *node) {
    tw_json_args(text, node, write_operand, &(int){0});
}

const char *tw_json_call(tw_arena *arena, const tw_node *node) {
    return tw_arena_text(arena, write_call, (void *)node);
}
