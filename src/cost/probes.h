/* Loops that do nothing but read memory or multiply, for measuring a machine's limits. */
#ifndef TW_COST_PROBES_H
#define TW_COST_PROBES_H

#include <stddef.h>

#include "tensorweld/tensor.h"

/* `data` is aligned to 64 bytes, and `bytes` a multiple of 256. */
void tw_probe_reading(const char *data, size_t bytes);

/* Multiplies for a millisecond or so, as fast as one thread can with the instructions of that
 * kernel set. `dtype` is f32, bf16 or i8. Returns how many operations it did. */
double tw_probe_products(const char *kernel_set, tw_dtype dtype);

#endif
