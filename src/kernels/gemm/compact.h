/* Reading compact panels, for the GEMM. */
#ifndef TW_KERNELS_GEMM_COMPACT_H
#define TW_KERNELS_GEMM_COMPACT_H

#include "kernels/isa/set_compact.h"

/* So many packets of each of a tile's panels fit the first cache with ease. */
enum { TW_CHUNK_PACKETS = 8 };

/* As a set's `expand` and `multiply_compact`, for panels that may be spilled. */
void tw_read_compact(const tw_kernel_set *set, char *lines, tw_compact_cursor *from, int64_t count);
void tw_stream_compact(const tw_kernel_set *set, const tw_tile *tile);

#endif
