/* The vector primitives that differ among x86's instruction sets only in their width. A simd.h
 * includes this after it has defined vec, vec_bits, vec_halves, MM(name) for its intrinsics, and
 * the VNNI_PREFIX that chooses that instruction's encoding. */
#ifndef TW_KERNELS_ISA_X86_SIMD_H
#define TW_KERNELS_ISA_X86_SIMD_H

typedef uint32_t vec_words __attribute__((vector_size(sizeof(vec))));
typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));
typedef uint16_t vec_shorts __attribute__((vector_size(sizeof(vec_halves))));
typedef long long vec_unaligned __attribute__((vector_size(sizeof(vec)), may_alias, aligned(1)));

TW_INLINE vec vec_splat(float value) {
    return MM(set1_ps)(value);
}

TW_INLINE vec vec_load(const void *data) {
    return MM(loadu_ps)(data);
}

TW_INLINE vec_words vec_load_words(const void *data) {
    return (vec_words)(*(const vec_unaligned *)data);
}

TW_INLINE void vec_store(void *data, vec value) {
    MM(storeu_ps)(data, value);
}

TW_INLINE vec_words vec_extend(vec_halves halves) {
    return (vec_words)MM(cvtepu16_epi32)(halves);
}

TW_INLINE vec vec_from_f16(vec_halves halves) {
    return MM(cvtph_ps)(halves);
}

TW_INLINE vec vec_fma(vec a, vec b, vec c) {
    return MM(fmadd_ps)(a, b, c);
}

TW_INLINE vec vec_fma_into(vec sums, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

TW_INLINE vec vec_min(vec a, vec b) {
    return MM(min_ps)(a, b);
}

TW_INLINE vec vec_max(vec a, vec b) {
    return MM(max_ps)(a, b);
}

TW_INLINE vec vec_sqrt(vec value) {
    return MM(sqrt_ps)(value);
}

TW_INLINE vec vec_floor(vec value) {
    return MM(floor_ps)(value);
}

TW_INLINE vec_ints vec_round_to_ints(vec value) {
    return (vec_ints)MM(cvtps_epi32)(value);
}

TW_INLINE vec vec_from_ints(vec_ints value) {
    return MM(cvtepi32_ps)((vec_bits)value);
}

TW_INLINE vec_ints vec_max_ints(vec_ints a, vec_ints b) {
    return (vec_ints)MM(max_epi32)((vec_bits)a, (vec_bits)b);
}

TW_INLINE vec_words vec_zip_bytes(vec_words low, vec_words high, int half) {
    return (vec_words)(half == 0 ? MM(unpacklo_epi8)((vec_bits)low, (vec_bits)high)
                                 : MM(unpackhi_epi8)((vec_bits)low, (vec_bits)high));
}

TW_INLINE vec_words vec_unzip_bytes(vec_words first, vec_words second) {
    return (vec_words)MM(packus_epi16)((vec_bits)first, (vec_bits)second);
}

TW_INLINE vec_words vec_add_words_into(vec_words sums, vec_words terms) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(terms));
    return sums;
}

/* VNNI's four products of unsigned and signed bytes, for the one file that is run only where the
 * processor has it. Around the intrinsic, GCC copies the sums between registers, and spills. */
TW_INLINE vec_words vec_dot_bytes_into(vec_words sums, vec_words a, vec_words b) {
    __asm__(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

/* One statement, since compilers would spill, and both products first, which Zen 3 runs faster. */
#define DEFINE_PAIR_OF_PRODUCTS(name, multiply, accumulate)                                        \
    TW_INLINE void name(vec_words *sums, const vec_words *a, vec_words b) {                        \
        vec_words first;                                                                           \
        __asm__ volatile(multiply " %3, %4, %2; " multiply " %3, %5, %3; " accumulate              \
                                  " %2, %0, %0; " accumulate " %3, %1, %1"                         \
                         : "+v"(sums[0]), "+v"(sums[1]), "=&v"(first), "+&v"(b)                    \
                         : "v"(a[0]), "v"(a[1]));                                                  \
    }

DEFINE_PAIR_OF_PRODUCTS(vec_subtract_byte_pairs, "vpmaddubsw", "vpsubw")
DEFINE_PAIR_OF_PRODUCTS(vec_add_short_pairs, "vpmaddwd", "vpaddd")

TW_INLINE vec_words vec_dot_shorts(vec_words a, vec_words b) {
    return (vec_words)MM(madd_epi16)((vec_bits)a, (vec_bits)b);
}

#endif
