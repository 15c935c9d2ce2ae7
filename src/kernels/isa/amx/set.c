/* The kernel set for AMX: that of AVX-512, with its products of bf16 and of bytes on tiles. It
 * keeps plain panels, which a tile register loads as they are. */
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/x86.h"

TW_DECLARE_KERNELS(avx512);
extern const tw_micro_kernel tw_avx512_amx_bf16;
extern const tw_matrix_unit tw_avx512_amx_bytes;
extern const tw_dot_kernels tw_avx512_vnni_dots;
extern const tw_strip_kernel tw_avx512_dot_strips;

/* Linux lends a process the tile registers only when it asks. */
static bool has_amx(void) {
    enum { BF16 = 1 << 22, TILE = 1 << 24, INT8 = 1 << 25, SAVES_TILES = 3 << 17 };
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return has_avx512_vnni() && has_all(read_cpuid(7, 0).edx, BF16 | TILE | INT8) &&
           has_all(saved_registers(), SAVES_TILES) &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

const tw_kernel_set tw_amx_set = {.name = "amx",
                                  .is_supported = has_amx,
                                  .is_opt_in = true,
                                  TW_TABLES_OF(avx512),
                                  .f16 = &tw_avx512_f16,
                                  .bf16 = &tw_avx512_amx_bf16,
                                  .f32 = &tw_avx512_f32,
                                  .dots = &tw_avx512_vnni_dots,
                                  .strips = &tw_avx512_dot_strips,
                                  .matrix_unit = &tw_avx512_amx_bytes};
