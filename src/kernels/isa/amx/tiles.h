/* AMX's instructions. A register's number must be a literal.
 *
 * GCC's intrinsics do not tell the compiler what memory they read, so these are assembly. */
#ifndef TW_KERNELS_ISA_AMX_TILES_H
#define TW_KERNELS_ISA_AMX_TILES_H

#include <stdint.h>

enum { TMM_ROWS = 16, TMM_BYTES = 64, TMM_REGISTERS = 8 };

typedef struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

#define tile_get_config(config) __asm__ volatile("sttilecfg %0" : "=m"(*(config)))
#define tile_set_config(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define tile_zero(tmm) __asm__ volatile("tilezero %%tmm" #tmm : :)
#define tile_load(tmm, data, stride)                                                               \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tmm                                             \
                     :                                                                             \
                     : "r"(data), "r"((int64_t)(stride))                                           \
                     : "memory")
#define tile_store(tmm, data, stride)                                                              \
    __asm__ volatile("tilestored %%tmm" #tmm ", (%0,%1,1)"                                         \
                     :                                                                             \
                     : "r"(data), "r"((int64_t)(stride))                                           \
                     : "memory")
#define tile_dot_bf16(sums, left, right)                                                           \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
/* The left's bytes are signed, and the right's unsigned. */
#define tile_dot_bytes(sums, left, right)                                                          \
    __asm__ volatile("tdpbsud %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

#endif
