/* What a 64-bit Arm processor supports beyond NEON, as Linux reports it. */
#ifndef TW_KERNELS_ISA_ARM_H
#define TW_KERNELS_ISA_ARM_H

#include <stdbool.h>
#include <sys/auxv.h>

static inline bool has_neon(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMD;
}

static inline bool has_dotprod(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

static inline bool has_i8mm(void) {
    return getauxval(AT_HWCAP2) & HWCAP2_I8MM;
}

static inline bool has_i8mm_and_bf16(void) {
    return has_i8mm() && getauxval(AT_HWCAP2) & HWCAP2_BF16;
}

#endif
