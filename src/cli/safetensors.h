/* Files of named tensors in the safetensors format: a JSON header, and then the bytes. */
#ifndef TW_CLI_SAFETENSORS_H
#define TW_CLI_SAFETENSORS_H

#include "cli/cli.h"

typedef struct named_tensor {
    char *name;
    tw_tensor tensor;
} named_tensor;

/* Zero-initialised, it is empty. The tensors are read-only, and may not be aligned. */
typedef struct tensor_file {
    void *map;
    size_t bytes;
    int count;
    named_tensor *tensors;
} tensor_file;

/* On failure too, `file` is to be closed. */
bool safetensors_open(const char *path, tensor_file *file, tw_error *error);
bool safetensors_parse(const char *data, size_t bytes, tensor_file *file, tw_error *error);
void safetensors_close(tensor_file *file);

/* The tensors are row-major. The file is replaced whole, or not at all. */
bool safetensors_write(const char *path, const named_tensor *tensors, int count, tw_error *error);

#endif
