/* A file that is replaced whole or not at all: it is written beside its place, then renamed. */
#ifndef TW_CLI_OUTPUT_FILE_H
#define TW_CLI_OUTPUT_FILE_H

#include <limits.h>
#include <stdio.h>

#include "cli/cli.h"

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

#endif
