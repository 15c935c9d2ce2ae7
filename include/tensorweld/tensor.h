/* Tensors as they cross the API: a description of memory that the caller owns. */
#ifndef TENSORWELD_TENSOR_H
#define TENSORWELD_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tensorweld/status.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TW_MAX_RANK = 8 };

/* The values are stable: new dtypes are appended. */
typedef enum tw_dtype {
    TW_BOOL,
    TW_U8,
    TW_I8,
    TW_I16,
    TW_I32,
    TW_I64,
    TW_F16,
    TW_BF16,
    TW_F32,
    TW_F64,
    TW_F8E4M3,
    TW_F8E5M2,
    TW_C64,
    TW_C128,
} tw_dtype;

typedef struct tw_tensor {
    void *data;
    tw_dtype dtype;
    int rank;
    int64_t shape[TW_MAX_RANK];
    int64_t strides[TW_MAX_RANK]; /* in elements, none negative */

    /* For a graph's parameters. A packed copy is kept under `identity`, which names the
     * allocation, and is made again when `version` changes. Identity 0 keeps no copy. */
    uint64_t identity;
    uint64_t version;

    /* Set only if `data` lies in a read-only mapping of a file. The pages that have been packed or
     * gathered from are then given back to the system, which reads them again if they are ever
     * needed. */
    bool is_mapped;
} tw_tensor;

/* The name that graphs use, such as "bf16". NULL if `dtype` is none of the above. */
TW_API const char *tw_dtype_name(tw_dtype dtype);
TW_API size_t tw_dtype_size(tw_dtype dtype);

/* A row-major tensor over `data`. `rank` is at most TW_MAX_RANK. */
TW_API tw_tensor tw_tensor_dense(void *data, tw_dtype dtype, int rank, const int64_t *shape);
TW_API int64_t tw_tensor_elements(const tw_tensor *tensor);

/* The bytes from its first element to the end of its last, gaps included. */
TW_API size_t tw_tensor_span(const tw_tensor *tensor);

/* Copies its elements to `memory` in row-major order. */
TW_API void tw_tensor_flatten(void *memory, const tw_tensor *tensor);

/* One element by its row-major position, for tools and tests. Booleans, integers and floats of 16
 * bits or more; other dtypes read as NaN and are not written. */
TW_API double tw_tensor_get(const tw_tensor *tensor, int64_t position);
TW_API void tw_tensor_set(const tw_tensor *tensor, int64_t position, double value);

#ifdef __cplusplus
}
#endif

#endif
