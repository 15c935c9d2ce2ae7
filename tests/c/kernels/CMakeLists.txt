add_library(tw_kernels_harness STATIC harness.c)
target_link_libraries(tw_kernels_harness PUBLIC tw_kernels ${CMOCKA_LIBRARY})

if(TARGET tw_kernels_avx512)
  # Built as the AVX-512 kernels are, so without AVX512-BF16.
  add_library(tw_emulated_dot OBJECT emulated_dot.c)
  target_compile_options(tw_emulated_dot
    PRIVATE $<TARGET_PROPERTY:tw_kernels_avx512,COMPILE_OPTIONS>)
  target_include_directories(tw_emulated_dot
    PRIVATE $<TARGET_PROPERTY:tw_kernels_avx512,INCLUDE_DIRECTORIES>)
  target_sources(tw_kernels_harness PRIVATE variants_x86.c $<TARGET_OBJECTS:tw_emulated_dot>)
else()
  target_sources(tw_kernels_harness PRIVATE variants_none.c)
endif()

foreach(subject attention feedback fused gemm map moves quant_gemm quantise routing rowwise)
  add_executable(test_kernels_${subject} test_${subject}.c)
  target_link_libraries(test_kernels_${subject} PRIVATE tw_kernels_harness)
  add_test(NAME kernels_${subject} COMMAND test_kernels_${subject})
endforeach()
target_link_libraries(test_kernels_feedback PRIVATE tw_rounding)
