/* What an x86-64 processor and its operating system support, for the kernel sets to ask. */
#ifndef TW_KERNELS_ISA_X86_H
#define TW_KERNELS_ISA_X86_H

#include <cpuid.h>
#include <stdbool.h>

/* The bits of XCR0 that tell which registers the operating system saves. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

/* All zeros if the processor has no such leaf. */
static inline cpuid_leaf read_cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

/* Faults without OSXSAVE. */
static inline unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static inline bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static inline bool has_avx2(void) {
    return has_all(read_cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
           has_all(saved_registers(), SAVES_YMM) && has_all(read_cpuid(7, 0).ebx, bit_AVX2);
}

static inline bool has_avx_vnni(void) {
    enum { AVX_VNNI = 1 << 4 };
    return has_avx2() && has_all(read_cpuid(7, 1).eax, AVX_VNNI);
}

static inline bool has_avx512(void) {
    return has_avx2() && has_all(saved_registers(), SAVES_ZMM) &&
           has_all(read_cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
}

static inline bool has_avx512_vnni(void) {
    return has_avx512() && has_all(read_cpuid(7, 0).ecx, bit_AVX512VNNI);
}

static inline bool has_avx512_bf16(void) {
    return has_avx512_vnni() && has_all(read_cpuid(7, 1).eax, bit_AVX512BF16);
}

#endif
