/* What the tests of the compiler and the runtime share. These fail the test rather than return an
 * error, so they are for its own thread only. */
#ifndef TW_TESTS_HELPERS_H
#define TW_TESTS_HELPERS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/error.h"
#include "tensorweld/tensorweld.h"

/* Like fail_msg, but known not to return. */
#define STOP(...)                                                                                  \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        abort();                                                                                   \
    } while (0)
#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) STOP("%s does not hold", #condition);                                    \
    } while (0)

/* From 0 to `bound` - 1, in the same sequence everywhere. */
int random_below(uint64_t *seed, int bound);

void assert_ok(const tw_error *error);
/* `words` are a part of the message. */
void assert_error(const tw_error *error, tw_status status, const char *words);

/* Writes `text` to a new file, which the caller removes. */
typedef struct temporary {
    char path[1024];
} temporary;
temporary temporary_file(const char *text);
temporary temporary_folder(void);

tw_engine *engine_of(const tw_option *options, int count);
#define ENGINE(...) engine_of((tw_option[]){__VA_ARGS__}, TW_COUNT_OF(((tw_option[]){__VA_ARGS__})))
/* A group's setup and teardown, which give its tests one engine as their state. */
int create_engine(void **state);
int free_engine(void **state);

tw_graph *graph_of(const char *text);
tw_program *program_of(tw_engine *engine, const char *text);

/* A row-major tensor over an array. */
#define TENSOR(data, dtype, ...)                                                                   \
    tw_tensor_dense(data, dtype, TW_COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
#define assert_floats(actual, ...)                                                                 \
    assert_memory_equal(actual, ((float[]){__VA_ARGS__}), sizeof((float[]){__VA_ARGS__}))

/* The tensors of one run, each in an allocation of exactly its size: the inputs, then the outputs.
 */
enum { MOST_TENSORS = 64 };
typedef struct call {
    int input_count, output_count;
    tw_tensor tensors[MOST_TENSORS];
} call;

/* Seeds the inputs; integers count along their last axis. False, with nothing to free, if the
 * symbols do not suit the graph. */
bool call_prepare(call *made, const tw_graph *graph, tw_program *program, const int64_t *symbols);
bool call_run(const call *made, tw_program *program, const tw_host *host, tw_error *error);
bool call_same_bits(const call *a, const call *b);
void call_free(call *made);

/* One layer with a KV cache, large enough for several threads. Its one symbol is at most 64. */
extern const char DECODER[];

#endif
