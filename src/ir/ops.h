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
    TW_FAMILY_RESHAPE,
    TW_FAMILY_PERMUTE,
    TW_FAMILY_EXPAND,
    TW_FAMILY_SLICE,
    TW_FAMILY_FULL,
    TW_FAMILY_ARANGE,
    TW_FAMILY_CAST,
    TW_FAMILY_CAT,
    TW_FAMILY_WHERE,
    TW_FAMILY_GATHER,
    TW_FAMILY_SCATTER,
    TW_FAMILY_ELEMENTWISE,
    TW_FAMILY_REDUCE,
    TW_FAMILY_ORDER,
    TW_FAMILY_HISTOGRAM,
    TW_FAMILY_QUOTIENT,
    TW_FAMILY_TRUE_POSITIONS,
    TW_FAMILY_MATMUL,
    TW_FAMILY_LINEAR,
    TW_FAMILY_ATTENTION,
    TW_FAMILY_ROPE,
    TW_FAMILY_SWIGLU,
    TW_FAMILY_MULS_ADD,
    TW_FAMILY_NORM,
    TW_FAMILY_QKV,
    TW_FAMILY_QUANTISE,
    TW_FAMILY_QUANT_LINEAR,
    TW_FAMILY_ALL_REDUCE,
    TW_FAMILY_BLOCKS,
    TW_FAMILY_COUNT,
} tw_family;

enum {
    TW_TRAIT_KEPT = 1 << 0,       /* never dead, and never merged with its twin */
    TW_TRAIT_VIEW = 1 << 1,       /* reads its first argument's memory another way */
    TW_TRAIT_CHEAP = 1 << 2,      /* a fusion may absorb it while it stays for other users */
    TW_TRAIT_COMMUTES = 1 << 3,   /* its first two arguments may swap */
    TW_TRAIT_FUSED = 1 << 4,      /* reports count it when it is formed */
    TW_TRAIT_COLLECTIVE = 1 << 5, /* all ranks of its `rank_group` run it together */
    TW_TRAIT_GROUPED = 1 << 6,    /* a linear with a weight for each group of rows, up to `ends` */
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
    const char *name;
    tw_family family;
    unsigned traits;
    tw_domain domain;            /* of an elementwise operator */
    tw_quantiser_kind quantiser; /* that it is, or ends with */
    /* Of a quantised linear's weight, or of a quantiser's result unless `out_dtype` says. */
    const tw_weight_format *format;
    int param_count;
    const tw_param *params;
    const char *results[TW_MAX_RESULTS + 1]; /* ended by NULL */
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

/* Whether a norm subtracts the mean first. */
bool tw_op_is_layer_norm(const tw_op *op);

/* The quantiser that an operator is or ends with, or TW_OP_COUNT. */
tw_opcode tw_op_quantiser(const tw_op *op);

/* The quantised linear that an operator of that family is a form of, and that one's grouped form.
 */
tw_opcode tw_op_quant_linear(const tw_op *op);
tw_opcode tw_op_grouped_form(tw_opcode quant_linear);

/* Where a collective's `rank` stands in its `rank_group`, or -1. */
int tw_group_position(tw_arg rank, tw_arg group);

/* For a linear's weight, its scale, its offset and the bias: the axis, from the end, that runs
 * along the result's columns. For any other parameter, 0. */
int tw_op_column_axis(const tw_op *op, int position);

#endif
