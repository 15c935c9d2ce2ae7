/* Matrix products: GEMMs with packed weights, and matmul. All that kernels.h promises holds here.
 *
 * A GEMM gives r(dequant(x) @ dequant(w)^T + bias), where dequant(q) = (level - offset) * scale and
 * floats stand for themselves. Nothing is rounded below fp32 before r(). An element's bits depend
 * on neither the other rows and columns, nor on how many there are.
 *
 * Where both sides are quantised, other than to fp8, K falls into *segments* that have one pair of
 * scales. Each is at least as long as the greatest common divisor of the two sides' groups. For
 * integers and MXFP4 its sum is exact, offsets included, however long it is.
 *
 * A packed weight suits this machine's kernel set only, and wants 64-byte alignment. */
#ifndef TW_KERNELS_GEMM_H
#define TW_KERNELS_GEMM_H

#include "base/formats.h"
#include "kernels/kernels.h"

/* Rows of K numbers. A group holds `group_size` of them; it divides K, and may be of any size,
 * except that a microscaled format's is even and may leave the last group short. */
typedef struct tw_gemm_operand {
    const tw_weight_format *format; /* NULL for floats, which have `values` alone */
    int64_t group_size;
    const tw_tensor *values; /* [..., K], or u8 [..., K/2] */
    const tw_tensor *scale;  /* [..., groups], free strides; floats, or u8 if microscaled */
    /* Optional, for integers: like `scale`, of any arithmetic dtype, holding whole numbers within
     * -256..256. (A fraction is honoured too, though the sums are then not exact.) */
    const tw_tensor *offset;
} tw_gemm_operand;

/* Packing */

/* A float weight is packed from `count` pieces [N_i, K], which stand for their concatenation. */
size_t tw_packed_size(const tw_machine *machine, tw_dtype dtype, int64_t n, int64_t k);
void tw_pack_weight(const tw_machine *machine, void *packed, const tw_tensor *pieces, int count);

/* Some can instead be packed compactly: in about 12 bits a number, with the same products. That
 * takes longer, and so is for weights that are kept. Parts that do not shrink put their other
 * 4 bits at `spill`, in the same allocation; the packer returns how many bytes they took. */
bool tw_can_compact(const tw_machine *machine, tw_dtype dtype, int64_t k);
size_t tw_compact_size(const tw_machine *machine, int64_t n, int64_t k);
size_t tw_largest_spill(int64_t n, int64_t k);
size_t tw_pack_compact(const tw_machine *machine, void *packed, void *spill,
                       const tw_tensor *pieces, int count);

/* A quantised weight's `values` are [N, ...] with free strides. The packed form is as small as they
 * and the scales are, within a few percent. It suits activations of x's format, which is NULL or
 * the weight's `activations`; nothing else of `x` is read. */
size_t tw_quant_packed_size(const tw_machine *machine, const tw_gemm_operand *x,
                            const tw_gemm_operand *weight);
void tw_pack_quant(const tw_machine *machine, void *packed, const tw_gemm_operand *x,
                   const tw_gemm_operand *weight);

/* Multiplying */

typedef struct tw_gemm_args {
    tw_gemm_operand x; /* `values` is rows */
    /* As it was packed; its tensors' data is not read, and may be gone. It is left empty for a
     * float weight, which has x's dtype. */
    tw_gemm_operand weight;
    const void *packed; /* from [N, K] */
    bool is_compact;
    const tw_tensor *bias; /* optional; rows [N], of any float dtype */
    const tw_tensor *out;  /* [..., N], of any float dtype */
} tw_gemm_args;

size_t tw_gemm_scratch(const tw_machine *machine, const tw_gemm_args *args);
void tw_gemm(const tw_machine *machine, const tw_gemm_args *args);

/* Groups of rows that each have a weight of their own: the experts of a mixture. */
typedef struct tw_row_groups {
    /* A vector of i32 or i64. Group i has the rows from ends[i - 1], or 0, up to ends[i]. Those
     * after the last group give zeros. */
    const tw_tensor *ends;
    size_t packed_bytes; /* of one weight; they are packed one after the other */
} tw_row_groups;

/* The first group whose end lies before its start or beyond `rows`, or -1. */
int64_t tw_find_bad_group(const tw_tensor *ends, int64_t rows);

/* `args` describe one group's weight, and have no bias. No group is bad. A row gets the bits that
 * tw_gemm would give it, and the weight of a group without rows is not read. */
size_t tw_grouped_gemm_scratch(const tw_machine *machine, const tw_gemm_args *args,
                               const tw_row_groups *groups);
void tw_grouped_gemm(const tw_machine *machine, const tw_gemm_args *args,
                     const tw_row_groups *groups);

/* out [..., M, N] = a [..., M, K] (rows) times b [..., K, N]: floats of one dtype, with one leading
 * shape. */
size_t tw_matmul_scratch(const tw_machine *machine, const tw_tensor *a, const tw_tensor *b);
void tw_matmul(const tw_machine *machine, const tw_tensor *out, const tw_tensor *a,
               const tw_tensor *b);

#endif
