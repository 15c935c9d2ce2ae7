file(GLOB sources CONFIGURE_DEPENDS *.c attention/*.c gemm/*.c rowwise/*.c tensor/*.c isa/reference/*.c)
add_library(tw_kernels STATIC ${sources} isa/sets.c)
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
  target_include_directories(${name} PRIVATE isa/${ARG_SIMD})
  target_link_libraries(${name} PRIVATE tw_base)
  target_sources(tw_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

file(GLOB vector_sources CONFIGURE_DEPENDS isa/vector/*.c)

# ThreadSanitizer looks at the loops that share out work, which all kernel sets have in common.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8
   AND NOT TW_SANITIZE STREQUAL "thread")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw) # PREFETCHW is a no-op where it is not supported
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  tw_add_vector_kernels(tw_kernels_avx2 SIMD avx2 FLAGS ${avx2_flags} SOURCES ${vector_sources})
  tw_add_vector_kernels(tw_kernels_avx512
    SIMD avx512 FLAGS ${avx512_flags} SOURCES ${vector_sources})
  tw_add_vector_kernels(tw_kernels_avx512_bf16
    SIMD avx512 FLAGS ${avx512_flags} -mavx512bf16 SOURCES isa/avx512/dot_bf16.c)
  tw_add_vector_kernels(tw_kernels_avx512_vnni
    SIMD avx512 FLAGS ${avx512_flags} -mavx512vnni SOURCES isa/avx512/dot_vnni.c)
  target_sources(tw_kernels PRIVATE isa/x86.c)
  target_compile_definitions(tw_kernels PRIVATE TW_X86_KERNELS)
endif()
