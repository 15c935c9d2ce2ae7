/* The x86-64 kernel sets, and what each asks of the processor and the operating system.
 * This file is compiled for the baseline, as it runs before anything is known about either. */
#include "kernels/isa/x86.h"

#include <cpuid.h>

/* The bits of XCR0 that tell which registers the operating system saves. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

/* All zeros if the processor has no such leaf. */
static cpuid_leaf read_cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

/* Faults without OSXSAVE. */
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static bool has_avx2(void) {
    return has_all(read_cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
           has_all(saved_registers(), SAVES_YMM) && has_all(read_cpuid(7, 0).ebx, bit_AVX2);
}

static bool has_avx512(void) {
    return has_avx2() && has_all(saved_registers(), SAVES_ZMM) &&
           has_all(read_cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
}

static bool has_avx512_vnni(void) {
    return has_avx512() && has_all(read_cpuid(7, 0).ecx, bit_AVX512VNNI);
}

static bool has_avx512_bf16(void) {
    return has_avx512_vnni() && has_all(read_cpuid(7, 1).eax, bit_AVX512BF16);
}

const tw_kernel_set tw_avx2_set = {
    .name = "avx2",
    .is_supported = has_avx2,
    .rows = &tw_avx2_rows,
    .products = &tw_avx2_products,
    .f16 = &tw_avx2_f16,
    .bf16 = &tw_avx2_bf16,
    .f32 = &tw_avx2_f32,
    .attention = &tw_avx2_attention,
    .compaction = &tw_avx2_compaction,
    .quantisers = &tw_avx2_quantisers,
    .decoding = &tw_avx2_decoding,
    .dots = &tw_avx2_dots,
};

/* The variants of "avx512" differ only in how they multiply bf16 and integers. */
#define AVX512_SET(test, bf16_multiplier, dot_kernels)                                             \
    {.name = "avx512",                                                                             \
     .is_supported = (test),                                                                       \
     .rows = &tw_avx512_rows,                                                                      \
     .products = &tw_avx512_products,                                                              \
     .f16 = &tw_avx512_f16,                                                                        \
     .bf16 = &(bf16_multiplier),                                                                   \
     .f32 = &tw_avx512_f32,                                                                        \
     .attention = &tw_avx512_attention,                                                            \
     .compaction = &tw_avx512_compaction,                                                          \
     .quantisers = &tw_avx512_quantisers,                                                          \
     .decoding = &tw_avx512_decoding,                                                              \
     .dots = &(dot_kernels)}

const tw_kernel_set tw_avx512_set = AVX512_SET(has_avx512, tw_avx512_bf16, tw_avx512_dots);
const tw_kernel_set tw_avx512_vnni_set =
    AVX512_SET(has_avx512_vnni, tw_avx512_bf16, tw_avx512_vnni_dots);
const tw_kernel_set tw_avx512_dot_set =
    AVX512_SET(has_avx512_bf16, tw_avx512_dot_bf16, tw_avx512_vnni_dots);
