add_library(tw_kernels STATIC
  attention.c
  compact.c
  compact_pack.c
  copy.c
  elements.c
  grouped.c
  index.c
  layer_norm.c
  linear.c
  map.c
  map_chain.c
  map_integers.c
  matmul.c
  narrow_decoded.c
  narrow_dots.c
  narrow_general.c
  narrow_linear.c
  narrow_pack.c
  norm_rope.c
  order.c
  pack.c
  quantise.c
  routing.c
  rowwise.c
  sets.c
  strips.c
  sum_parts.c
  visibility.c
  walk.c
  reference/attention.c
  reference/decoding.c
  reference/products.c
  reference/quantisers.c
  reference/rows.c)
target_link_libraries(tw_kernels PUBLIC tw_base)

# Compiles SOURCES into tw_kernels with the instructions that FLAGS allow, and with the vector
# primitives of the folder SIMD. Nothing else is compiled with those flags.
function(tw_add_vector_kernels name)
  cmake_parse_arguments(ARG "" SIMD "FLAGS;SOURCES" ${ARGN})
  add_library(${name} OBJECT ${ARG_SOURCES})
  target_compile_options(${name} PRIVATE ${ARG_FLAGS})
  if(TW_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL "Debug")
    # With a check on every access, the inlined and unrolled loops would take minutes to compile.
    # At -O0, GCC 12 crashes on them.
    target_compile_options(${name} PRIVATE -O1 -DTW_KEEP_LOOPS)
  endif()
  target_include_directories(${name} PRIVATE ${ARG_SIMD})
  target_link_libraries(${name} PRIVATE tw_base)
  target_sources(tw_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

set(vector_sources
  vector/attention.c
  vector/compaction.c
  vector/decoding.c
  vector/dots.c
  vector/products.c
  vector/quantisers.c
  vector/rows.c)

# ThreadSanitizer looks at the loops that share out work, which all kernel sets have in common.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8
   AND NOT TW_SANITIZE STREQUAL "thread")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw) # PREFETCHW is a no-op where it is not supported
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  tw_add_vector_kernels(tw_kernels_avx2 SIMD avx2 FLAGS ${avx2_flags} SOURCES ${vector_sources})
  tw_add_vector_kernels(tw_kernels_avx512
    SIMD avx512 FLAGS ${avx512_flags} SOURCES ${vector_sources})
  tw_add_vector_kernels(tw_kernels_avx512_bf16
    SIMD avx512 FLAGS ${avx512_flags} -mavx512bf16 SOURCES avx512/dot_bf16.c)
  tw_add_vector_kernels(tw_kernels_avx512_vnni
    SIMD avx512 FLAGS ${avx512_flags} -mavx512vnni SOURCES avx512/dot_vnni.c)
  target_sources(tw_kernels PRIVATE x86.c)
  target_compile_definitions(tw_kernels PRIVATE TW_X86_KERNELS)
endif()
