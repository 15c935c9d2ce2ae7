/* The tensorweld command. It uses the public API only. */
#ifndef TW_CLI_CLI_H
#define TW_CLI_CLI_H

#include "tensorweld/tensorweld.h"
#include <limits.h>
#include <stdio.h>

enum { EXIT_BAD_INPUT = 1, EXIT_BAD_USAGE = 2 };
enum { MAX_ARGUMENTS = 256 };

/* The flags of estimate that are lists. Of a sweep's cases, the later of these change faster, so
 * that neighbours share a rewrite. */
enum { BY_SCHEME, BY_TP, BY_DEVICE, BY_BATCH, BY_TOKENS, BY_CONTEXT, SWEEP_AXES };

typedef struct sweep {
    int lengths[SWEEP_AXES]; /* 0 for a flag that is not given */
    const char *schemes[MAX_ARGUMENTS], *device_names[MAX_ARGUMENTS];
    int64_t counts[SWEEP_AXES][MAX_ARGUMENTS];
    tw_step_case common;
    const char *trace_path;
    tw_device *devices[MAX_ARGUMENTS]; /* the command fills in these two */
    int case_count;
} sweep;

/* The flags of a deployment and of a plan, besides those that a sweep has. */
typedef struct deploying {
    bool is_asked_for;
    const char *engine_name;
    tw_deployment split;
    tw_load load;
    tw_plan_goal goal;
} deploying;

/* A command line, with the flags that the command knows taken out of the compiler's options. */
typedef struct invocation {
    const char *command, *graph_path;
    const char *print_after, *output_path, *html, *name;
    bool json, csv, profile, prove;
    bool graph_only; /* the command needs no weights */
    int runs;
    int64_t context; /* -1 if it is not given */
    int token_count, size_count, option_count, input_count;
    const char *input_paths[MAX_ARGUMENTS];
    int64_t tokens[MAX_ARGUMENTS];
    tw_symbol_value sizes[MAX_ARGUMENTS];
    tw_option options[MAX_ARGUMENTS + 2]; /* with room for mpirun's and a command's own */
    char ranks[12];                       /* the value of mpirun's option */
    tw_check_settings check;
    sweep sweep;
    deploying deploying;
} invocation;

/* `words` starts with the command's name. They are written to, and `call` points into them. */
bool read_flags(int count, char **words, bool has_graph, invocation *call, tw_error *error);

/* A graph, compiled with an invocation's options. */
typedef struct compiled {
    tw_engine *engine;
    const tw_graph *graph;
    const tw_model *model; /* NULL if the command needs no weights */
    tw_graph *own_graph;   /* of these two, one at most is there to be freed */
    tw_model *own_model;
    tw_program *program;
    int64_t *symbols; /* from --size, or else the graph's examples, or else 1 */
} compiled;

/* On failure too, `result` is to be closed. */
bool open_graph(const invocation *call, compiled *result, tw_error *error);
void close_graph(compiled *graph);

/* Compiles the graph of `first` with the options that `call` has by then. `first` must outlive it.
 */
bool reopen_graph(const invocation *call, const compiled *first, compiled *result, tw_error *error);

/* A symbol's value, or NULL; and an input's number, or -1. */
int64_t *find_symbol(const compiled *graph, const char *name);
int find_input(const compiled *graph, const char *name);

/* By its ending or its first word, so that a rule file may have any name. */
bool is_rule_file(const char *path);

bool is_size_given(const invocation *call, const char *name);

static inline size_t bytes_of(const tw_tensor *tensor) {
    return (size_t)tw_tensor_elements(tensor) * tw_dtype_size(tensor->dtype);
}

/* The first of --tokens, or else the count that the symbols give. */
int64_t chosen_tokens(const invocation *call, const compiled *graph);

/* Sets `error`, and is false. */
bool fail(tw_error *error, tw_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Returns whether there was a text. One of JSON lacks its line end, and gets it here. */
bool print_and_free(char *text, bool json);

/* The report for that many tokens, as text or as JSON, for the caller to free. NULL on failure. */
char *describe_fusions(const compiled *graph, int64_t tokens, bool json, tw_error *error);

void print_limits(const tw_limits *limits, bool json);
void print_profile(const tw_profile *profile, bool json);

/* Loads the devices, the sweep and the graph of a command that has estimate's flags. */
typedef bool estimator_job(tw_estimator *estimator, const invocation *call, tw_error *error);
bool with_estimator(invocation *call, estimator_job *job, tw_error *error);
tw_step_case case_at(const sweep *s, int number);

bool asks_for_deployment(const invocation *call);
bool estimate_deployment(invocation *call, tw_error *error);

bool command_plan(invocation *call, tw_error *error);
bool command_suggest(invocation *call, tw_error *error);
bool command_opt(invocation *call, tw_error *error);
bool command_explain(invocation *call, tw_error *error);
bool command_run(invocation *call, tw_error *error);
bool command_check(invocation *call, tw_error *error);
bool command_emit(invocation *call, tw_error *error);
bool command_bench(invocation *call, tw_error *error);
bool command_estimate(invocation *call, tw_error *error);
bool command_calibrate(invocation *call, tw_error *error);

/* A file that is replaced whole or not at all: it is written beside its place, then renamed. */
typedef struct output_file {
    FILE *stream;
    const char *path;
    char target[PATH_MAX];
    char temporary[PATH_MAX]; /* empty for a device or a pipe, which is written as it is */
} output_file;

/* If it succeeds, output_commit must follow. */
bool output_open(output_file *out, const char *path, tw_error *error);

/* Fails if any write to the stream has, and then leaves nothing behind. */
bool output_commit(output_file *out, tw_error *error);

/* All three steps, for a text, which it frees. A NULL is an earlier failure. */
bool output_text(const char *path, char *text, tw_error *error);

/* Under mpirun */

/* Starts MPI if a launcher has started several of this process, and fails if that is another MPI's.
 * `tp` then defaults to their number, and only the first keeps its standard output. */
bool start_ranks(invocation *call, tw_error *error);

/* These do what is right for a single process too. They come after start_ranks. */
bool has_other_ranks(void);
bool join_ranks(tw_engine *engine, tw_error *error);
bool is_first_rank(void);

/* The first rank's `choice`, for what all ranks must do alike. */
bool follow_first_rank(bool choice);

/* After a failure the other ranks may be gone, so this then waits for none. */
void end_ranks(bool succeeded);

#endif
