if(NOT is_x86_64)
  return()
endif()
# PREFETCHW is a no-op where it is not supported.
tw_add_kernels(tw_kernels_avx2 FLAGS -mavx2 -mfma -mf16c -mprfchw SOURCES ${vector_sources})
tw_add_kernel_sets(tw_avx2_set)
