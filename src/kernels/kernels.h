/* The kernels: every computation of the runtime, on strided tensors.
 *
 * Kernels know no graph, and neither allocate nor start threads: a tw_machine lends them both.
 * Loops are written once; a kernel set supplies only the innermost ones. The reference set defines
 * each operator. gemm.h, quantisers.h and recurrences.h declare the kernels that are not here.
 *
 * What holds for all of them:
 *  - The caller has checked shapes and dtypes. Any size may be zero.
 *  - "Rows" marks a tensor whose last axis has stride 1 (or one element). Its other strides, and
 *    all strides of unmarked inputs, are free, 0 included. Outputs are row-major unless stated,
 *    and overlap no input. Data is aligned to its element only, and nothing beyond it is read.
 *  - Arithmetic is fp32, and r() rounds to the output's dtype.
 *  - A result's bits depend on the inputs and the kernel set only, never on the thread count.
 *  - A NaN's sign and payload are unspecified, and AVX512-BF16 products flush subnormals.
 *  - A fused kernel gives the same bits as the sequence of kernels that it stands for, in the same
 *    set. Attention, which has no such sequence, is the exception. */
#ifndef TW_KERNELS_KERNELS_H
#define TW_KERNELS_KERNELS_H

#include <stdbool.h>

#include "base/interval.h"
#include "base/scalar_ops.h"
#include "tensorweld/tensor.h"

/* Kernel sets */

typedef struct tw_kernel_set tw_kernel_set;

/* The sets that this processor can run, fastest first, and then NULL. None is opt-in. */
const tw_kernel_set *tw_kernel_set_at(int index);
/* One that it can run, by its name, or with NULL the first of those. NULL if there is none. */
const tw_kernel_set *tw_kernel_set_find(const char *name);
const char *tw_kernel_set_name(const tw_kernel_set *set);

/* Whether it multiplies int8 faster if the codes leave headroom. See headroom.h. */
bool tw_gains_by_headroom(const tw_kernel_set *set);

/* `thread` is below tw_machine.threads, and no two running tasks have the same one. */
typedef void tw_task(void *argument, int64_t task, int thread);

typedef struct tw_machine {
    const tw_kernel_set *set;
    int threads;
    /* Runs tasks 0 to count - 1, and returns when all are done. Each thread takes a block of them
     * in order, and then helps with the others'. So kernels that split their rows alike find them
     * in the same caches. It costs about a microsecond, so small work should not use it. */
    void (*parallel)(void *pool, int64_t count, tw_task *task, void *argument);
    void *pool;
    /* Aligned to 64 bytes, uninitialised, and as large as the kernel's _scratch function asks.
     * Those functions read neither this field nor any tensor's data, and their answers do not grow
     * steadily with the sizes, so they are asked for each call's own. */
    void *scratch;
} tw_machine;

/* Moving data. These take any dtype. */

/* Same shapes; `out` has free strides. Differing dtypes are real, and are cast. To fp8, a cast
 * saturates. */
void tw_copy(const tw_machine *machine, const tw_tensor *out, const tw_tensor *in);

void tw_copy_bytes(const tw_machine *machine, void *out, const void *in, int64_t bytes);

/* out = condition ? chosen : otherwise. Same shapes; the last two have the output's dtype. */
void tw_where(const tw_machine *machine, const tw_tensor *out, const tw_tensor *condition,
              const tw_tensor *chosen, const tw_tensor *otherwise);

/* The first index found out of range, and the size of the axis that it missed. */
typedef struct tw_bad_index {
    int64_t index, size;
} tw_bad_index;

/* out[a..., i..., b...] = in[a..., indices[0][i...], indices[1][i...], ..., b...], where the
 * indexed axes start at `axis`. The `count` indices are i32 or i64 and have one shape. With `wrap`,
 * negative ones count from the end. Returns false, with `bad` set, if one is out of range. */
bool tw_gather(const tw_machine *machine, const tw_tensor *out, const tw_tensor *in, int axis,
               const tw_tensor *indices, int count, bool wrap, tw_bad_index *bad);

/* target[a..., index[i], b...] = source[a..., i, b...] in place; `target` has free strides, and of
 * equal indices the last wins. Fails like tw_gather, and has then written nothing. */
bool tw_scatter(const tw_machine *machine, const tw_tensor *target, int axis,
                const tw_tensor *index, const tw_tensor *source, bool wrap, tw_bad_index *bad);

/* Elementwise operators and reductions */

/* Operands have the output's shape. Either all are floats, whose dtypes may differ, or all are
 * integers and booleans, which are computed in 64 bits. */
void tw_map(const tw_machine *machine, tw_scalar_op op, const tw_tensor *out,
            const tw_tensor *operands);

enum { TW_MOST_OPERANDS = 3, TW_CHAIN_INPUTS = 9, TW_CHAIN_LINKS = 16 };

typedef enum tw_chain_link_kind { TW_LINK_MAP, TW_LINK_COPY, TW_LINK_WHERE } tw_chain_link_kind;

/* A call of tw_map, tw_copy or tw_where. An operand is the number of one of the chain's inputs, or
 * TW_CHAIN_INPUTS more than that of an earlier link. */
typedef struct tw_chain_link {
    tw_chain_link_kind kind;
    tw_scalar_op op; /* of a map */
    tw_dtype dtype;  /* of the result */
    int operand_count, operands[TW_MOST_OPERANDS];
} tw_chain_link;

typedef struct tw_chain {
    int input_count, link_count;
    tw_chain_link links[TW_CHAIN_LINKS];
} tw_chain;

/* Gives the last link's result in one pass over the inputs, which have the output's shape. */
void tw_map_chain(const tw_machine *machine, const tw_chain *chain, const tw_tensor *out,
                  const tw_tensor *inputs);

typedef enum tw_row_op {
    TW_ROW_SUM,     /* to [..., 1]; floats, or i64 */
    TW_ROW_MEAN,    /* to [..., 1]; floats: the sum, divided by the width */
    TW_ROW_MAX,     /* to [..., 1]; floats, or i64; NaN wins; the width is not 0 */
    TW_ROW_CUMSUM,  /* same shape; floats, summed in f64 as PyTorch does, or i64 */
    TW_ROW_SOFTMAX, /* same shape; floats */
} tw_row_op;

/* Works along the last axis. `in` is rows, and has the output's dtype. */
void tw_rowwise(const tw_machine *machine, tw_row_op op, const tw_tensor *out, const tw_tensor *in);

/* Fused operators, on floats. Pointers marked optional may be NULL. */

/* With n = x * rsqrt(mean(x * x) + eps) and w = weight + weight_offset, both in fp32, the norm is
 * r(w * r(n)) if `cast_first`, else r(w * n), and r(n) without a weight. Then r(norm + bias). */
typedef struct tw_norm_stage {
    const tw_tensor *weight; /* optional; rows [H], of any float dtype */
    const tw_tensor *bias;   /* optional; rows [H], of x's dtype */
    float eps;
    float weight_offset; /* not added if it is 0, so that a weight of -0 keeps its sign */
    bool cast_first;
} tw_norm_stage;

typedef struct tw_norm_args {
    const tw_tensor *x;        /* rows [..., H] */
    const tw_tensor *residual; /* optional; rows like x. The norm is then of r(x + residual). */
    tw_norm_stage stage;
    const tw_tensor *out;         /* optional */
    const tw_tensor *sum;         /* optional: r(x + residual) */
    const tw_tensor *inverse_rms; /* optional: the rsqrt term, f32 [..., 1] */
} tw_norm_args;

void tw_norm(const tw_machine *machine, const tw_norm_args *args);

/* r(silu(gate) * the norm of x), where only the norm is rounded before. `gate` is rows like x. */
void tw_gated_norm(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                   const tw_tensor *gate, const tw_norm_stage *stage);

/* With c = x - mean(x), it is r(c * rsqrt(mean(c * c) + eps) * weight + bias), all in fp32. The
 * bias may have any float dtype too. It has no `weight_offset`, `cast_first` or `inverse_rms`. */
void tw_layer_norm(const tw_machine *machine, const tw_norm_args *args);

/* Sets some rows of `out` [rows, width] to r(parts[0] + parts[1] + ...), summed from the left. A
 * part holds just those rows, and may be them. With a `norm`, of matrices and with a residual,
 * whose `x` and `out` are `out`, that is applied to each row as it is summed. */
void tw_sum_rows(const tw_machine *machine, const tw_tensor *out, tw_interval rows,
                 const char *const *parts, int count, const tw_norm_args *norm);
void tw_sum_elements(const tw_machine *machine, void *out, tw_dtype dtype, int64_t elements,
                     const char *const *parts, int count);

/* r(r(x * cos) + r(rotate(x) * sin)) over the first R columns; the rest are copied. rotate() maps
 * the halves (a, b) to (-b, a), or does so with each pair of neighbours if `interleaved`. */
typedef struct tw_rope_stage {
    const tw_tensor *cos, *sin; /* rows [..., R] with x's leading shape and dtype; R is even */
    bool interleaved;
} tw_rope_stage;

/* `x` is rows. */
void tw_rope(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
             const tw_rope_stage *rope);

/* Splits each row of a merged projection into heads, then norms and rotates those of q and k. */
typedef struct tw_qkv_args {
    const tw_tensor *qkv; /* rows [..., (q_heads + 2 * kv_heads) * D] */
    tw_norm_stage q_norm, k_norm;
    tw_rope_stage rope;         /* one row for each row of qkv, shared by its heads */
    const tw_tensor *q, *k, *v; /* [..., heads, D] */
} tw_qkv_args;

void tw_qkv_norm_rope(const tw_machine *machine, const tw_qkv_args *args);

/* r(r(activation(gate)) * up), where the activation is SILU, GELU or GELU_TANH. Same types. */
void tw_swiglu(const tw_machine *machine, tw_scalar_op activation, const tw_tensor *out,
               const tw_tensor *gate, const tw_tensor *up);

/* r(r(x * scale) + y). Same types. */
void tw_muls_add(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 const tw_tensor *y, float scale);

/* softmax(q k^T * scale + mask) v, where query head h uses KV head h / (H / KV heads).
 * A query that may see no key gives zeros. A key that no query of a batch entry may see has no
 * effect, whatever its k and v hold, and long runs of such keys cost almost nothing.
 * Without `causal`, a bias of -2^127 or less hides a key too, where the query has a greater one.
 * A query's bits depend only on itself and on the keys that it sees, with their numbers. */
typedef struct tw_attention_args {
    const tw_tensor *q;    /* rows [B, H, T, D] */
    const tw_tensor *k;    /* rows [B, KV heads, S, D] */
    const tw_tensor *v;    /* rows [B, KV heads, S, Dv] */
    const tw_tensor *mask; /* optional; rows [B, H, T, S]: bool (true: seen), or any float, added */
    bool causal;           /* query t sees keys 0 to t only, besides the mask */
    float scale;
    const tw_tensor *out; /* rows [B, H, T, Dv] */
    float softcap;        /* unless 0, a scaled score s becomes softcap * tanh(s / softcap) */
    bool blind_is_nan;    /* a query that may see no key gives NaN instead, as softmax does */

    /* Optional, for a paged cache. B is then 1, and the T queries are those of several sequences,
     * each up to its entry of `ends`. Key s of a sequence is at s % TW_PAGE_TOKENS in its page
     * s / TW_PAGE_TOKENS of k and v. There must be a mask, whose width is that of the keys. */
    const tw_tensor *ends;  /* rows i64 [sequences] */
    const tw_tensor *pages; /* rows i64 [sequences, any] */
    /* For k and v of i8, with D a multiple of 4: f32 [B, KV heads, S, 1], adjacent along S. */
    const tw_tensor *k_scale, *v_scale;
    /* Optional, and like k of floats: the end of each key. The rest, in k, has an even width. */
    const tw_tensor *k_rope;

    /* Lets a set that gains by it cut the softmax's weights to bf16 where v is bf16. On pages of
     * i8, it may round those weights and q to 16 bits of their peak. */
    bool may_be_coarse;
} tw_attention_args;

size_t tw_attention_scratch(const tw_machine *machine, const tw_attention_args *args);
/* False if `ends` do not rise to T, or a key that is seen has no page within k. */
bool tw_attention(const tw_machine *machine, const tw_attention_args *args);

/* Routing: choosing experts, and ordering tokens */

/* The first elements of each row in sorted order, and where they stood. -0 equals 0, and NaN is
 * above every number. */
typedef struct tw_order_args {
    const tw_tensor *x; /* rows, of an arithmetic dtype */
    bool descending;
    bool stable; /* equal elements keep their order; otherwise they fall as in PyTorch's topk */
    bool sorted; /* unless this or `stable` is set, those chosen come in the order of its topk */
    const tw_tensor *values, *indices; /* [..., count], of x's dtype and of i64; count <= width */
} tw_order_args;

size_t tw_order_scratch(const tw_machine *machine, const tw_order_args *args);
void tw_order(const tw_machine *machine, const tw_order_args *args);

/* r(0 + x[0] + x[1] + ...) along an axis other than the last, summed from the left, as over a
 * token's experts. `x` is rows of floats, and `out` has its shape but for a 1 at that axis. */
enum { TW_MOST_SLICES = 32 };
void tw_sum_slices(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x, int axis);

/* Counts the f32 elements of `x` in each of the equal bins from `low` to `high`, into an i64
 * vector. The last bin includes `high`; what lies outside, or is NaN, is not counted. */
void tw_histogram(const tw_machine *machine, const tw_tensor *counts, const tw_tensor *x, float low,
                  float high);

/* floor(x / divisor) of integers, for a positive divisor. Same types. */
void tw_quotient(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 int64_t divisor);

/* Fills an i64 vector, as far as it goes, with the positions of a boolean vector's true elements.
 * Returns how many there are. */
int64_t tw_true_positions(const tw_tensor *positions, const tw_tensor *mask);

#endif
