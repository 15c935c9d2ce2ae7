if(NOT is_x86_64)
  return()
endif()
tw_add_kernels(tw_kernels_avx512 FLAGS ${avx512_flags} SOURCES ${vector_sources})
tw_add_kernels(tw_kernels_avx512_bf16 FLAGS ${avx512_flags} -mavx512bf16
               SOURCES coarse_attention.c dot_bf16.c paired_attention.c)
tw_add_kernels(tw_kernels_avx512_vnni FLAGS ${avx512_flags} -mavx512vnni
               SOURCES ../vnni/dots.c byte_attention.c dot_gemv.c dot_strip.c)
tw_add_kernel_sets(tw_avx512_bf16_set tw_avx512_vnni_set tw_avx512_set)
