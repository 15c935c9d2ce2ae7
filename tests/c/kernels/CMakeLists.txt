add_library(tw_kernels_harness STATIC harness.c)
target_link_libraries(tw_kernels_harness PUBLIC tw_kernels ${CMOCKA_LIBRARY})

# Each source is built as the kernels of that set are, so without the instructions that it models.
function(emulate set)
  add_library(tw_emulated_${set} OBJECT ${ARGN})
  target_compile_options(tw_emulated_${set}
    PRIVATE $<TARGET_PROPERTY:tw_kernels_${set},COMPILE_OPTIONS>)
  target_include_directories(tw_emulated_${set}
    PRIVATE $<TARGET_PROPERTY:tw_kernels_${set},INCLUDE_DIRECTORIES>)
  target_sources(tw_kernels_harness PRIVATE $<TARGET_OBJECTS:tw_emulated_${set}>)
endfunction()

if(TARGET tw_kernels_avx512)
  emulate(avx512 emulated_dot.c)
  emulate(avx2 emulated_amx.c emulated_vnni.c)
  target_sources(tw_kernels_harness PRIVATE variants_x86.c)
elseif(TARGET tw_kernels_neon)
  target_sources(tw_kernels_harness PRIVATE variants_arm.c)
else()
  target_sources(tw_kernels_harness PRIVATE variants_none.c)
endif()

foreach(subject attention feedback fused gemm headroom map moves opt_in quant_gemm quantise
                recurrences routing rowwise)
  add_executable(test_kernels_${subject} test_${subject}.c)
  target_link_libraries(test_kernels_${subject} PRIVATE tw_kernels_harness)
  add_test(NAME kernels_${subject} COMMAND test_kernels_${subject})
endforeach()
target_link_libraries(test_kernels_feedback PRIVATE tw_rounding)
target_link_libraries(test_kernels_opt_in PRIVATE tw_runtime)
