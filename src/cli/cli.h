/* The tensorweld command. It uses the public API only. */
#ifndef TW_CLI_CLI_H
#define TW_CLI_CLI_H

#include "tensorweld/tensorweld.h"

enum { EXIT_BAD_INPUT = 1, EXIT_BAD_USAGE = 2 };
enum { MAX_ARGUMENTS = 256 };

/* A command line, with the flags that the command knows taken out of the compiler's options. */
typedef struct invocation {
    const char *graph_path;
    const char *print_after;
    bool json;
    int runs;
    int token_count, size_count, option_count;
    int64_t tokens[MAX_ARGUMENTS];
    tw_option sizes[MAX_ARGUMENTS];
    tw_option options[MAX_ARGUMENTS + 2]; /* with room for mpirun's and a command's own */
} invocation;

/* A graph, compiled with an invocation's options. */
typedef struct compiled {
    tw_engine *engine;
    tw_graph *graph;
    tw_program *program;
    int64_t *symbols; /* from --size, or else the graph's examples, or else 1 */
} compiled;

/* On failure too, `result` is to be closed. */
bool open_graph(const invocation *call, compiled *result, tw_error *error);
void close_graph(compiled *graph);

/* The first of --tokens, or else the count that the symbols give. */
int64_t chosen_tokens(const invocation *call, const compiled *graph);

/* Sets `error`, and is false. */
bool fail(tw_error *error, tw_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A whole decimal number, not negative. */
bool parse_count(const char *text, int64_t *count);

/* The report for that many tokens, as text or as JSON, for the caller to free. NULL on failure. */
char *describe_fusions(const compiled *graph, int64_t tokens, bool json, tw_error *error);

bool command_opt(invocation *call, tw_error *error);
bool command_explain(invocation *call, tw_error *error);
bool command_bench(invocation *call, tw_error *error);

#endif
