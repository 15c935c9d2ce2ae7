/* tensorweld's all-reduce beside Open MPI's, in turns within the same processes, in f32. Start it
 * with mpirun. It prints a line of JSON for each size, with the microseconds of each round. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"

enum { WIDTH = 512, MOST_ROWS = 8192, ROUNDS = 15 }; /* rows of 2 KiB, up to 16 MiB */
enum { PEER, OURS, FUSED, APART, UNFUSED, CONTENDERS };

static const char SUM[] = "return total";
static const char SUM_AND_NORM[] = "sum = add(total, residual)  squares = mul(sum, sum)"
                                   "  variance = mean(squares, -1)  variance = add(variance, 1e-6)"
                                   "  scale = rsqrt(variance)  out = mul(sum, scale)"
                                   "  out = mul(weight, out)  return out, sum";

static const struct {
    const char *name, *ending;
    tw_option option;
} RECIPES[CONTENDERS] = {
    [PEER] = {"open_mpi", NULL, {0}},
    [OURS] = {"ours", SUM, {"fuse", "true"}},
    [FUSED] = {"fused", SUM_AND_NORM, {"fuse", "true"}},
    [APART] = {"apart", SUM_AND_NORM, {"fuse_allreduce_rms", "false"}},
    [UNFUSED] = {"unfused", SUM_AND_NORM, {"fuse", "false"}},
};

static tw_error error;

static void require(bool holds) {
    if (holds) return;
    fprintf(stderr, "all_reduce: %s\n", error.status ? error.message : "out of memory");
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static tw_program *compile(int contender, int rank, int size) {
    char text[1024], group[512] = "0";
    for (int i = 1, length = 1; i < size && i < 64; i++)
        length += snprintf(group + length, sizeof group - (size_t)length, ", %d", i);
    int length =
        snprintf(text, sizeof text,
                 "graph { input x: f32[t, %d]  input residual: f32[t, %d]  param weight: f32[%d]"
                 "  total = all_reduce(x, %d, [%s])  %s }",
                 WIDTH, WIDTH, WIDTH, rank, group, RECIPES[contender].ending);
    const tw_option options[] = {
        {"threads", "1"}, {"enable_sp", "false"}, RECIPES[contender].option};
    tw_engine *engine = tw_engine_create(options, 3, &error);
    require(engine && join_ranks(engine, &error));
    tw_graph *graph = tw_graph_parse(text, (size_t)length, "benchmark", &error);
    tw_program *program = graph ? tw_compile(engine, graph, &error) : NULL;
    require(program);
    tw_graph_free(graph);
    return program;
}

/* The tensors are x, the residual, the weight, and two outputs. */
static double microseconds(tw_program *program, int outputs, const tw_tensor *tensors) {
    const int repeats = 2 + MOST_ROWS / 4 / (int)tensors->shape[0];
    double start = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = -1; i < repeats; i++) {
        if (i == 0) start = MPI_Wtime();
        if (program)
            require(tw_program_run(program, tensors, 3, tensors + 3, outputs, NULL, &error));
        else
            MPI_Allreduce(tensors[0].data, tensors[3].data, (int)tw_tensor_elements(tensors),
                          MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    return 1e6 * (MPI_Wtime() - start) / repeats;
}

static void measure(tw_program *const *programs, float *const *memory, int64_t rows) {
    tw_tensor tensors[5];
    for (int i = 0; i < 5; i++)
        tensors[i] = i == 2 ? tw_tensor_dense(memory[i], TW_F32, 1, (int64_t[]){WIDTH})
                            : tw_tensor_dense(memory[i], TW_F32, 2, (int64_t[]){rows, WIDTH});
    double times[CONTENDERS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < CONTENDERS; i++)
            times[i][round] = microseconds(programs[i], i == OURS ? 1 : 2, tensors);
    printf("{\"bytes\": %zu", (size_t)rows * WIDTH * sizeof(float));
    for (int i = 0; i < CONTENDERS; i++) {
        printf(", \"%s\": [", RECIPES[i].name);
        for (int round = 0; round < ROUNDS; round++)
            printf("%.3f%s", times[i][round], round + 1 < ROUNDS ? ", " : "]");
    }
    puts("}");
}

int main(void) {
    static invocation call;
    int rank, size;
    if (!start_ranks(&call, &error) || call.option_count == 0) {
        fputs("usage: mpirun -n 2 all_reduce\n", stderr);
        return EXIT_FAILURE;
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    static tw_program *programs[CONTENDERS];
    static float *memory[5];
    for (int i = OURS; i < CONTENDERS; i++)
        programs[i] = compile(i, rank, size);
    for (int i = 0; i < 5; i++) {
        memory[i] = aligned_alloc(4096, sizeof(float) * MOST_ROWS * WIDTH);
        require(memory[i]);
        for (int at = 0; memory[i] && at < MOST_ROWS * WIDTH; at++)
            memory[i][at] = (float)(at % 251) / 251;
    }
    for (int64_t rows = 1; rows <= MOST_ROWS; rows *= 2)
        measure(programs, memory, rows);
    end_ranks(true);
    return EXIT_SUCCESS;
}
