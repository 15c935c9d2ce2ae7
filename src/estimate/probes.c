/* Loops that do nothing but read memory or multiply, for measuring a machine's limits. */
#include "estimate/estimator.h"

/* Twelve sums hide the latency of every processor's multiplier, and fit AVX2's registers. */
enum { ROUNDS = 500000, SUMS = 12, STREAMS = 4, LINE = 64, PREFETCH_AHEAD = 1024 };

typedef float four_floats __attribute__((vector_size(16)));

/* A word of each cache line brings in all of it. */
void tw_probe_reading(const char *data, size_t bytes) {
    const size_t stream = bytes / STREAMS;
    for (size_t at = 0; at < stream; at += LINE) {
        for (size_t i = 0; i < STREAMS; i++) {
            const char *line = data + i * stream + at;
            if (at + PREFETCH_AHEAD < stream) __builtin_prefetch(line + PREFETCH_AHEAD);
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
PROBE(avx512_floats, 32, "vfmadd231ps %%zmm15, %%zmm15, %%zmm\\i")
PROBE(avx512_bf16, 64, "vdpbf16ps %%zmm15, %%zmm15, %%zmm\\i")
PROBE(avx512_integers, 128, "vpdpbusd %%zmm15, %%zmm15, %%zmm\\i")

double tw_probe_products(const char *kernel_set, tw_dtype dtype) {
    bool is_wide = !strcmp(kernel_set, "avx512");
    if (!is_wide && strcmp(kernel_set, "avx2") != 0) return portable_products();
    if (dtype == TW_I8)
        return is_wide && __builtin_cpu_supports("avx512vnni") ? avx512_integers()
                                                               : avx2_integers();
    if (dtype == TW_BF16 && is_wide && __builtin_cpu_supports("avx512bf16")) return avx512_bf16();
    return is_wide ? avx512_floats() : avx2_floats();
}

#else

double tw_probe_products(const char *kernel_set, tw_dtype dtype) {
    (void)kernel_set, (void)dtype;
    return portable_products();
}

#endif
