/* Batched products of two activations: b is packed into the scratch, a block of columns at a time,
 * and then is a weight like any other. So a matmul and a linear give the same bits.
 *
 * With enough blocks, each is one thread's work. Otherwise all threads work on each in turn. */
#include "kernels/gemm/driver.h"

enum { MAX_PACKED_BYTES = 512 << 10, MIN_BLOCKS_PER_THREAD = 2 };

typedef struct matmul_job {
    const tw_machine *machine;
    const tw_tensor *out, *a, *b;
    int64_t rows, depth, columns;
    int64_t block_columns, blocks_per_matrix, blocks;
    tw_machine worker; /* what one block runs on */
    int workers;
    int64_t packed_bytes, worker_bytes;
} matmul_job;

static matmul_job make_job(const tw_machine *machine, const tw_tensor *a, const tw_tensor *b) {
    matmul_job job = {.machine = machine,
                      .a = a,
                      .b = b,
                      .rows = a->shape[a->rank - 2],
                      .depth = tw_row_width(a),
                      .columns = tw_row_width(b)};
    int64_t matrices = tw_position_count(a, a->rank - 2);
    if (matrices == 0 || job.rows == 0 || job.columns == 0) return job;

    int64_t tile_bytes = TW_SUMS_WIDTH * tw_max(job.depth, 1) * tw_float_size(a->dtype);
    int64_t tiles = tw_max(MAX_PACKED_BYTES / tile_bytes, 1);
    job.block_columns = tw_min(tiles * TW_SUMS_WIDTH, job.columns);
    job.blocks_per_matrix = tw_ceil_div(job.columns, job.block_columns);
    job.blocks = matrices * job.blocks_per_matrix;

    bool apart = job.blocks >= (int64_t)MIN_BLOCKS_PER_THREAD * machine->threads;
    job.workers = apart ? machine->threads : 1;
    job.worker = apart ? tw_one_thread(machine) : *machine;
    job.packed_bytes = (int64_t)tw_packed_size(machine, a->dtype, job.block_columns, job.depth);
    const tw_gemm_args args = {.x.values = a, .out = b}; /* which is as wide as the result */
    job.worker_bytes = job.packed_bytes + tw_gemm_part_scratch(&job.worker, &args, job.rows);
    return job;
}

size_t tw_matmul_scratch(const tw_machine *machine, const tw_tensor *a, const tw_tensor *b) {
    matmul_job job = make_job(machine, a, b);
    return (size_t)(job.workers * job.worker_bytes);
}

/* A matrix of `tensor`, from one of its columns on. */
static tw_tensor matrix_of(const tw_tensor *tensor, int64_t matrix, int64_t column,
                           int64_t columns) {
    int axis = tensor->rank - 2;
    tw_tensor view = {.dtype = tensor->dtype,
                      .rank = 2,
                      .shape = {tensor->shape[axis], columns},
                      .strides = {tensor->strides[axis], tensor->strides[axis + 1]}};
    if (tw_tensor_elements(&view) > 0)
        view.data = tw_position_address(tensor, axis, matrix) +
                    column * view.strides[1] * tw_float_size(view.dtype);
    return view;
}

static tw_tensor transposed(tw_tensor matrix) {
    return (tw_tensor){.data = matrix.data,
                       .dtype = matrix.dtype,
                       .rank = 2,
                       .shape = {matrix.shape[1], matrix.shape[0]},
                       .strides = {matrix.strides[1], matrix.strides[0]}};
}

static void block_task(void *argument, int64_t task, int thread) {
    const matmul_job *job = argument;
    int64_t matrix = task / job->blocks_per_matrix;
    int64_t column = task % job->blocks_per_matrix * job->block_columns;
    int64_t columns = tw_min(job->block_columns, job->columns - column);
    tw_tensor x = matrix_of(job->a, matrix, 0, job->depth);
    tw_tensor weight = transposed(matrix_of(job->b, matrix, column, columns));
    tw_tensor out = matrix_of(job->out, matrix, column, columns);

    char *packed = (char *)job->machine->scratch + thread * job->worker_bytes;
    tw_machine worker = job->worker;
    worker.scratch = packed + job->packed_bytes;
    tw_pack_weight(&worker, packed, &weight, 1);
    tw_gemm_args args = {.x.values = &x, .packed = packed, .out = &out};
    tw_gemm_part(&worker, &args, (tw_interval){0, job->rows},
                 (tw_interval){0, tw_ceil_div(columns, TW_PANEL_COLUMNS)}, job->columns);
}

void tw_matmul(const tw_machine *machine, const tw_tensor *out, const tw_tensor *a,
               const tw_tensor *b) {
    matmul_job job = make_job(machine, a, b);
    job.out = out;
    tw_machine in_turn = tw_one_thread(machine);
    tw_run_tasks(job.workers > 1 ? machine : &in_turn, job.blocks, block_task, &job);
}
