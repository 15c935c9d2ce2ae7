/* Several engines as the ranks of one graph, each run on a thread of its own. */
#ifndef TW_TESTS_RANKS_H
#define TW_TESTS_RANKS_H

#include "sockets.h"

typedef enum connection {
    IN_PROCESS,
    SHARED_MEMORY, /* set up through a transport */
    MESSAGES,
    MIXED, /* messages to the last rank, and shared memory among the others */
    CONNECTION_COUNT,
} connection;

typedef struct rank {
    tw_engine *engine;
    tw_program *program;
    call call;
    tw_error error;
} rank;

typedef struct ranks {
    int count;
    rank each[MOST_RANKS];
    sockets sockets[MOST_RANKS];
} ranks;

/* `options` are for all, and end with a NULL key; they may be NULL. */
void ranks_start(ranks *all, int count, connection how, const tw_option *options);
void ranks_stop(ranks *all);

/* In `text`, "$" stands for the rank and "GROUP" for the list of all. The call has seeded inputs,
 * which are the same on all ranks. Whatever the rank had before is freed. */
void rank_prepare(rank *one, int number, int count, const char *text, const int64_t *symbols);
void ranks_prepare(ranks *all, const char *text, const int64_t *symbols);

/* Runs every rank that has a program. The first also requires that all succeed. */
void ranks_run(ranks *all);
void ranks_try(ranks *all);

/* How often the rank's program formed that operator for that many tokens. */
int formed(tw_program *program, int64_t tokens, const char *name);

static inline tw_tensor *input_of(ranks *all, int number, int index) {
    return &all->each[number].call.tensors[index];
}

static inline tw_tensor *output_of(ranks *all, int number, int index) {
    return input_of(all, number, all->each[number].call.input_count + index);
}

void fill_with(const tw_tensor *tensor, double value);
void fill_seeded(const tw_tensor *tensor, uint64_t seed);
bool same_bits(const tw_tensor *a, const tw_tensor *b);

#endif
