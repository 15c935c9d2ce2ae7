/* The operator table, made from base/scalar_ops.h and ops.def. */
#ifndef TW_IR_OPS_H
#define TW_IR_OPS_H

#include "base/formats.h"
#include "base/scalar_ops.h"
#include "ir/arg.h"

/* The elementwise operators come first, so that their opcodes are their tw_scalar_op. */
/* clang-format off */
typedef enum tw_opcode {
#define TW_OP_WITH(id, ...) TW_OP_##id,
    TW_SCALAR_OPS(TW_OP_WITH)
#include "ir/ops.def"
    TW_OP_COUNT
} tw_opcode;
/* clang-format on */

typedef enum tw_family {
    TW_FAMILY_EDGE,
    TW_FAMILY_FOREIGN,
    TW_FAMILY_STORE,
#define TW_FAMILY(id, ...) TW_FAMILY_##id,
#include "ir/ops.def" /* NOLINT(readability-duplicate-include): read once for each table */
    TW_FAMILY_COUNT,
} tw_family;

enum {
    TW_TRAIT_KEPT = 1 << 0,       /* never dead, and never merged with an equal node */
    TW_TRAIT_VIEW = 1 << 1,       /* reads its first argument's memory another way */
    TW_TRAIT_CHEAP = 1 << 2,      /* a fusion may absorb it while it stays for other users */
    TW_TRAIT_COMMUTES = 1 << 3,   /* its first two arguments may swap */
    TW_TRAIT_FUSED = 1 << 4,      /* reports count it when it is formed */
    TW_TRAIT_COLLECTIVE = 1 << 5, /* all ranks of its `rank_group` run it together */
    TW_TRAIT_GROUPED = 1 << 6,    /* a linear with a weight for each group of rows, up to `ends` */
    TW_TRAIT_CENTRES = 1 << 7,    /* a norm that subtracts the mean first */
    /* Up to any quantiser, a result depends only on what its operands, broadcast, have at the same
     * element, or in the same row. Sharding and the cost model need to know no more. */
    TW_TRAIT_POINTWISE = 1 << 8,
    TW_TRAIT_ROWWISE = 1 << 9,
};

typedef enum tw_param_kind {
    TW_PARAM_TENSOR,
    TW_PARAM_TENSORS,
    TW_PARAM_OPERAND, /* a tensor or a number */
    TW_PARAM_NUMBER,  /* a size, a float or a boolean */
    TW_PARAM_SIZE,
    TW_PARAM_SIZES,
    TW_PARAM_COUNT,     /* a positive constant */
    TW_PARAM_AXIS,      /* of the first argument; held counting from the end, as patterns name it */
    TW_PARAM_AXES,      /* held counting from 0 */
    TW_PARAM_LAST_AXES, /* held counting from the end */
    TW_PARAM_RANK,
    TW_PARAM_RANKS,
    TW_PARAM_FLOAT,
    TW_PARAM_BOOL,
    TW_PARAM_DTYPE,
    TW_PARAM_STRING,
} tw_param_kind;

typedef struct tw_param_kind_names {
    const char *type, *description; /* for hosts, and for messages */
} tw_param_kind_names;

extern const tw_param_kind_names TW_PARAM_KINDS[];

typedef struct tw_param {
    const char *name;
    tw_param_kind kind;
    bool nullable, keyword_only;
    tw_arg fallback; /* missing if the argument is required */
    /* A linear packs its weight, with that one's scale and offset. These and its bias have an axis,
     * counted from the end, that runs along the result's columns. Other parameters have 0. */
    bool is_packed;
    int column_axis;
} tw_param;

typedef enum tw_domain {
    TW_DOMAIN_REAL,
    TW_DOMAIN_NUMBER,
    TW_DOMAIN_BITS,
    TW_DOMAIN_COMPARE,
} tw_domain;

enum { TW_MAX_PARAMS = 16, TW_MAX_RESULTS = 5 };

typedef struct tw_op {
    tw_opcode code;
    tw_family family;
    unsigned traits;
    tw_domain domain;            /* of an elementwise operator */
    tw_quantiser_kind quantiser; /* that it is, or ends with */
    int param_count;
    const tw_param *params;
    const char *name, *results[TW_MAX_RESULTS + 1]; /* the results are ended by NULL */
    /* Of a quantised linear's weight, or of a quantiser's result unless `out_dtype` says. */
    const tw_weight_format *format;
    const struct tw_op *plain; /* itself without its quantiser, all-reduce or groups, or NULL */
} tw_op;

extern const tw_op TW_OPS[TW_OP_COUNT];

/* An operator that text may call, or NULL. */
const tw_op *tw_op_find(const char *name, size_t length);
const char *tw_op_nearest(const char *name);

int tw_op_result_count(const tw_op *op);

/* The position of a parameter or of a result, or -1. */
int tw_op_param(const tw_op *op, const char *name);
int tw_op_result(const tw_op *op, const char *name);

/* The position of the parameter that a call's next argument is for: the one named `keyword`, or
 * if that is NULL, number `position`. -1, with `error` set, if there is none. */
int tw_op_place(const tw_op *op, int position, const char *keyword, tw_error *error);

/* The elementwise operator that swiglu's `activation` names, or NULL. */
const tw_op *tw_op_activation(const char *name);

/* The operator that is only that quantiser. `format` is that of its result. */
const tw_op *tw_quantiser_op(tw_quantiser_kind kind, const tw_weight_format *format);

/* The linear for weights of that format, in its plain or its grouped form. */
const tw_op *tw_quant_linear_op(const tw_weight_format *format, bool grouped);

/* Where a collective's `rank` stands in its `rank_group`, or -1. */
int tw_group_position(tw_arg rank, tw_arg group);

/* A parameter's column_axis. It is 0 beyond the parameters, as for a foreign call's arguments. */
static inline int tw_op_column_axis(const tw_op *op, int position) {
    return position < op->param_count ? op->params[position].column_axis : 0;
}

#endif
