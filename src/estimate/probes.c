/* Loops that do nothing but read memory or multiply, for measuring a machine's limits. */
#include "estimate/estimator.h"

/* Twelve sums hide the latency of every processor's multiplier, and fit AVX2's registers. */
enum { ROUNDS = 500000, SUMS = 12, LINE = 64, BYTES_IN_FLIGHT = 4096 };

typedef float four_floats __attribute__((vector_size(16)));

/* A word of each cache line brings in all of it. */
void tw_probe_reading(const char *data, size_t bytes, size_t streams) {
    const size_t stream = bytes / streams, ahead = BYTES_IN_FLIGHT / streams;
    for (size_t at = 0; at < stream; at += LINE) {
        for (size_t i = 0; i < streams; i++) {
            const char *line = data + i * stream + at;
            if (at + ahead < stream) __builtin_prefetch(line + ahead);
            (void)*(const volatile uint64_t *)line;
        }
    }
}

static double portable_products(void) {
    volatile float unknown = 1;
    four_floats sums[SUMS], factor = {unknown, unknown, unknown, unknown}, total = {0};
    for (int i = 0; i < SUMS; i++)
        sums[i] = factor * (float)i;
    for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++)
            sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < SUMS; i++)
        total += sums[i];
    unknown = total[0] + total[1] + total[2] + total[3];
    return 8.0 * SUMS * ROUNDS;
}

#ifdef __x86_64__

#include "kernels/isa/x86.h"

/* In `step`, \i is the number of a sum's register. Registers 12 to 15 hold zeros, or are spare. */
#define PROBE(name, ops, step)                                                                     \
    static double name(void) {                                                                     \
        int rounds = ROUNDS;                                                                       \
        __asm__ volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" step                   \
                         "\n.endr\ndec %0\njnz 1b\nvzeroupper"                                     \
                         : "+r"(rounds)                                                            \
                         :                                                                         \
                         : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",   \
                           "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");  \
        return (double)(ops) * SUMS * ROUNDS;                                                      \
    }

PROBE(avx2_floats, 16, "vfmadd231ps %%ymm15, %%ymm15, %%ymm\\i")
PROBE(avx2_integers, 64,
      "vpmaddubsw %%ymm15, %%ymm15, %%ymm14\nvpmaddwd %%ymm15, %%ymm14, %%ymm14\n"
      "vpaddd %%ymm14, %%ymm\\i, %%ymm\\i")
/* vpdpbusd ymm0, ymm15, ymm15 and so on, in bytes, since older assemblers do not know AVX-VNNI. */
PROBE(avx2_vnni, 64, ".byte 0xc4, 0xc2 - (\\i >> 3 << 7), 0x05, 0x50, 0xc7 + ((\\i & 7) << 3)")
PROBE(avx512_floats, 32, "vfmadd231ps %%zmm15, %%zmm15, %%zmm\\i")
PROBE(avx512_bf16, 64, "vdpbf16ps %%zmm15, %%zmm15, %%zmm\\i")
PROBE(avx512_integers, 128, "vpdpbusd %%zmm15, %%zmm15, %%zmm\\i")

/* AMX is held against the limits of AVX-512. */
double tw_probe_products(const char *kernel_set, tw_dtype dtype) {
    if (!strcmp(kernel_set, "reference")) return portable_products();
    const bool is_wide = strcmp(kernel_set, "avx2") != 0;
    if (dtype == TW_I8 && is_wide && has_avx512_vnni()) return avx512_integers();
    if (dtype == TW_I8) return has_avx_vnni() ? avx2_vnni() : avx2_integers();
    if (dtype == TW_BF16 && is_wide && has_avx512_bf16()) return avx512_bf16();
    return is_wide ? avx512_floats() : avx2_floats();
}

#elif defined(__aarch64__)

#include "kernels/isa/arm.h"

/* `code` is the instruction with registers 0, 31 and 31, which needs no assembler's flag. Four
 * pipes want twice as many sums. */
#define PROBE(name, ops, code)                                                                     \
    static double name(void) {                                                                     \
        int rounds = ROUNDS;                                                                       \
        __asm__ volatile("movi v31.4s, 0\n1:\n.irp i,0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,"  \
                         "25,26,27,28,29,30\n.inst " #code " + \\i\n.endr\n"                       \
                         "subs %w0, %w0, 1\nb.ne 1b"                                               \
                         : "+r"(rounds)                                                            \
                         :                                                                         \
                         : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v16", "v17",     \
                           "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27",   \
                           "v28", "v29", "v30", "v31");                                            \
        return (double)(ops) * (2 * SUMS - 1) * ROUNDS;                                            \
    }

PROBE(fmla, 8, 0x4e3fcfe0)
PROBE(bfdot, 16, 0x6e5fffe0)
PROBE(sdot, 32, 0x4e9f97e0)
PROBE(usmmla, 64, 0x4e9fafe0)

double tw_probe_products(const char *kernel_set, tw_dtype dtype) {
    if (!strcmp(kernel_set, "reference")) return portable_products();
    if (dtype == TW_I8 && has_dotprod()) return has_i8mm() ? usmmla() : sdot();
    return dtype == TW_BF16 && has_i8mm_and_bf16() ? bfdot() : fmla();
}

#else

double tw_probe_products(const char *kernel_set, tw_dtype dtype) {
    (void)kernel_set, (void)dtype;
    return portable_products();
}

#endif
