/* Types of tensors, values, and the arguments that a node holds. */
#ifndef TW_IR_ARG_H
#define TW_IR_ARG_H

#include "base/dtype.h"
#include "ir/size.h"

/* A type says nothing of strides: layout is the runtime's choice. */
typedef struct tw_type {
    tw_dtype dtype;
    int rank;
    tw_size dims[TW_MAX_RANK];
} tw_type;

/* A negative axis counts from the end. */
static inline tw_size tw_dim(const tw_type *type, int axis) {
    return type->dims[axis < 0 ? type->rank + axis : axis];
}

bool tw_same_dims(const tw_size *a, const tw_size *b, int count);
bool tw_same_shape(const tw_type *a, const tw_type *b);
bool tw_same_type(const tw_type *a, const tw_type *b);

/* Widens `shape` to what it and `other` broadcast to. False if they provably might not. */
bool tw_broadcast(tw_type *shape, const tw_type *other);
bool tw_broadcasts_to(const tw_type *type, const tw_type *target);

void tw_type_print(tw_text *text, const tw_type *type);
tw_phrase tw_show_type(const tw_type *type);

/* A result of a node; see graph.h. */
typedef struct tw_value {
    struct tw_node *node;
    struct tw_use *uses;
    const char *name;           /* a wish for printing; may be NULL or taken */
    struct tw_value *successor; /* what took its place, or NULL */
    int id;                     /* below the graph's value_count */
    bool replaced_by_user;      /* one of the user's rules chose the successor */
    bool has_original;          /* a host's graph has it, or a value whose place it took */
    bool may_be_stored;         /* if not, no store goes to it or to a view of it */
    tw_type type;
} tw_value;

typedef enum tw_arg_kind {
    TW_ARG_MISSING, /* left out of a call; a native node holds the default instead */
    TW_ARG_NONE,
    TW_ARG_TENSOR,
    TW_ARG_SIZE, /* any integer */
    TW_ARG_FLOAT,
    TW_ARG_BOOL,
    TW_ARG_DTYPE,
    TW_ARG_STRING,
    TW_ARG_LIST,
} tw_arg_kind;

typedef struct tw_arg {
    tw_arg_kind kind;
    int count; /* of a list's items */
    union {
        tw_value *value;
        tw_size size;
        double number;
        bool flag;
        tw_dtype dtype;
        const char *string;
        struct tw_arg *items;
    };
} tw_arg;

#define TW_NONE ((tw_arg){.kind = TW_ARG_NONE})
#define TW_TENSOR(v) ((tw_arg){.kind = TW_ARG_TENSOR, .value = (v)})
#define TW_SIZE(s) ((tw_arg){.kind = TW_ARG_SIZE, .size = (s)})
#define TW_INT(i) TW_SIZE(tw_size_of(i))
#define TW_FLOAT(f) ((tw_arg){.kind = TW_ARG_FLOAT, .number = (f)})
#define TW_FLAG(b) ((tw_arg){.kind = TW_ARG_BOOL, .flag = (b)})
#define TW_DTYPE(d) ((tw_arg){.kind = TW_ARG_DTYPE, .dtype = (d)})
#define TW_STRING(s) ((tw_arg){.kind = TW_ARG_STRING, .string = (s)})
#define TW_LIST(array, n) ((tw_arg){.kind = TW_ARG_LIST, .count = (n), .items = (array)})

static inline bool tw_arg_is_given(tw_arg arg) {
    return arg.kind != TW_ARG_MISSING && arg.kind != TW_ARG_NONE;
}

static inline bool tw_arg_is_int(tw_arg arg) {
    return arg.kind == TW_ARG_SIZE && tw_size_is_constant(arg.size);
}

/* The tensor, or NULL for any other kind of argument. */
static inline tw_value *tw_arg_value(tw_arg arg) {
    return arg.kind == TW_ARG_TENSOR ? arg.value : NULL;
}

/* False unless `arg` is a float, a constant integer or a boolean. */
bool tw_arg_number(tw_arg arg, double *number);

/* Of one kind and with the same bits: 1 differs from 1.0, and 0.0 from -0.0. */
bool tw_arg_identical(tw_arg a, tw_arg b);

/* Like tw_arg_identical, but an integer equals the float of its value. */
bool tw_arg_equal(tw_arg a, tw_arg b);

uint64_t tw_arg_hash(tw_arg arg);

/* A list of `count` sizes, in the arena. */
tw_arg tw_arg_sizes(tw_arena *arena, const tw_size *sizes, int count);

/* Tensors print as `names[id]`, or as their types if `names` is NULL. */
void tw_arg_print(tw_text *text, tw_arg arg, const char *const *names);
tw_phrase tw_show_arg(tw_arg arg);

#endif
