/* The operands are small whole numbers, so every order of summation must give the same bits. */
#include "runtime/kernel_check.h"

#include <inttypes.h>

#include "base/random.h"
#include "kernels/gemm.h"
#include "kernels/isa/set.h"
#include "runtime/system.h"

enum { MOST_ROWS = 49, COLUMNS = 83, MOST_DEPTH = 1088, MOST_GROUPS = MOST_DEPTH / 32 };
enum { PACKED_BYTES = 1 << 18 };

typedef struct product {
    tw_dtype dtype;
    int64_t rows, depth, group_size;
} product;

/* Below, at and above a tile's rows, with a K that is sliced, and one that ends within a step. */
static const product PRODUCTS[] = {
    {TW_BF16, 1, 64, 0},  {TW_BF16, 16, 70, 0}, {TW_BF16, MOST_ROWS, MOST_DEPTH, 0},
    {TW_I8, 9, 128, 128}, {TW_I8, 32, 96, 32},  {TW_I8, MOST_ROWS, MOST_DEPTH, 64},
};

typedef struct memory {
    char packed[PACKED_BYTES];
    uint16_t x[MOST_ROWS * MOST_DEPTH], weight[COLUMNS * MOST_DEPTH];
    float x_scales[MOST_ROWS * MOST_GROUPS], weight_scales[COLUMNS * MOST_GROUPS];
    float out[2][MOST_ROWS * COLUMNS];
} memory;

static tw_tensor filled(void *data, tw_dtype dtype, int64_t rows, int64_t columns, int most) {
    tw_tensor matrix = tw_tensor_dense(data, dtype, 2, (int64_t[]){rows, columns});
    uint64_t state = (uint64_t)rows;
    for (int64_t i = 0; i < rows * columns; i++)
        tw_tensor_set(&matrix, i, tw_random_below(&state, 2 * most + 1) - most);
    return matrix;
}

/* False if memory ran out. */
static bool multiply(const tw_kernel_set *set, product sizes, memory *room, float *results) {
    const bool is_float = sizes.dtype == TW_BF16;
    const int64_t groups = is_float ? 0 : sizes.depth / sizes.group_size;
    const tw_tensor x = filled(room->x, sizes.dtype, sizes.rows, sizes.depth, 20);
    const tw_tensor weight = filled(room->weight, sizes.dtype, COLUMNS, sizes.depth, 127);
    const tw_tensor x_scales = filled(room->x_scales, TW_F32, sizes.rows, groups, 2);
    const tw_tensor weight_scales = filled(room->weight_scales, TW_F32, COLUMNS, groups, 2);
    const tw_tensor out = tw_tensor_dense(results, TW_F32, 2, (int64_t[]){sizes.rows, COLUMNS});
    const tw_weight_format *int8 = &TW_WEIGHT_FORMATS[TW_WEIGHT_INT8];
    tw_machine machine = {.set = set, .threads = 1};
    tw_gemm_args args = {.x.values = &x, .packed = room->packed, .out = &out};
    if (is_float) {
        tw_pack_weight(&machine, room->packed, &weight, 1);
    } else {
        args.x = (tw_gemm_operand){int8, sizes.group_size, &x, &x_scales, NULL};
        args.weight = (tw_gemm_operand){int8, sizes.group_size, &weight, &weight_scales, NULL};
        tw_pack_quant(&machine, room->packed, &args.x, &args.weight);
    }
    tw_pages scratch = tw_pages_allocate(tw_gemm_scratch(&machine, &args));
    machine.scratch = scratch.data;
    if (!machine.scratch) return false;
    tw_gemm(&machine, &args);
    tw_pages_free(&scratch);
    return true;
}

static bool check_product(const tw_kernel_set *set, product sizes, memory *room, tw_error *error) {
    if (!multiply(set, sizes, room, room->out[0]) ||
        !multiply(tw_kernel_set_find("reference"), sizes, room, room->out[1]))
        return tw_fail_memory(error);
    for (int64_t i = 0; i < sizes.rows * COLUMNS; i++)
        if (room->out[0][i] != room->out[1][i])
            return tw_fail(
                error, TW_ERROR_UNSUPPORTED,
                "the %s kernels fail their check on this processor: a product of %" PRId64
                " rows of %s gives %g, not %g. Unset TENSORWELD_ISA",
                set->name, sizes.rows, tw_dtype_name(sizes.dtype), room->out[0][i],
                room->out[1][i]);
    return true;
}

bool tw_check_kernel_set(const tw_kernel_set *set, tw_error *error) {
    if (!set->is_opt_in) return true;
    tw_pages room = tw_pages_allocate(sizeof(memory));
    bool passed = room.data || tw_fail_memory(error);
    for (int i = 0; passed && i < TW_COUNT_OF(PRODUCTS); i++)
        passed = check_product(set, PRODUCTS[i], room.data, error);
    tw_pages_free(&room);
    return passed;
}
