/* Weights that were rounded with error feedback, in a file. docs/calibration.md has its format.
 *
 * A weight is known by a *key*, which follows from its contents. So one file serves every graph and
 * process that has those weights, and a weight that has changed is simply not found. */
#ifndef TW_ROUNDING_STORE_H
#define TW_ROUNDING_STORE_H

#include "base/error.h"
#include "base/formats.h"

typedef struct tw_rounded_weight {
    uint64_t key;
    const tw_weight_format *format;
    void *data; /* the rows of scales, and then the rows of codes */
    size_t bytes;
} tw_rounded_weight;

/* Zero-initialised, it is empty. */
typedef struct tw_rounding_store {
    void *mapping;
    size_t mapped_bytes;
    tw_rounded_weight *weights;
    int count;
} tw_rounding_store;

/* Of all the bytes. It is no defence against someone who seeks a collision. */
uint64_t tw_digest_bytes(const void *bytes, size_t count);

bool tw_write_roundings(const char *path, const tw_rounded_weight *weights, int count,
                        tw_error *error);

/* Checks the whole file, and maps it. On failure the store stays empty. */
bool tw_open_roundings(tw_rounding_store *store, const char *path, tw_error *error);
void tw_close_roundings(tw_rounding_store *store);

/* NULL if there is none. */
const tw_rounded_weight *tw_find_rounding(const tw_rounding_store *store, uint64_t key);

#endif
