file(GLOB sources CONFIGURE_DEPENDS *.c attention/*.c gemm/*.c recurrent/*.c rowwise/*.c
     tensor/*.c isa/*.c isa/reference/*.c)
file(GLOB vector_sources CONFIGURE_DEPENDS isa/vector/*.c)
add_library(tw_kernels STATIC ${sources})
target_link_libraries(tw_kernels PUBLIC tw_base)

# For the folder of an instruction set: compiles SOURCES into tw_kernels with the instructions that
# FLAGS allow, and with the folder's simd.h. Nothing else is compiled with those flags.
function(tw_add_kernels name)
  cmake_parse_arguments(ARG "" "" "FLAGS;SOURCES" ${ARGN})
  add_library(${name} OBJECT ${ARG_SOURCES})
  target_compile_options(${name} PRIVATE ${ARG_FLAGS})
  if(TW_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL "Debug")
    # With a check on every access, the inlined and unrolled loops would take minutes to compile.
    # At -O0, GCC 12 crashes on them.
    target_compile_options(${name} PRIVATE -O1 -DTW_KEEP_LOOPS)
  endif()
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE tw_base)
  target_sources(tw_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Lists the sets that the folder's set.c defines, fastest first. That file is compiled without
# flags, as it runs before anything is known about the processor.
function(tw_add_kernel_sets)
  target_sources(tw_kernels PRIVATE set.c)
  set_property(TARGET tw_kernels APPEND PROPERTY KERNEL_SETS ${ARGN})
endfunction()

# Defines TW_HAVE_<name>, here and in C, if the compiler takes the flag of a newer extension.
include(CheckCCompilerFlag)
function(tw_compiler_knows flag name)
  check_c_compiler_flag(${flag} TW_HAVE_${name})
  if(TW_HAVE_${name})
    target_compile_definitions(tw_kernels PRIVATE TW_HAVE_${name})
  else()
    message(WARNING "The compiler does not know ${flag}, so the ${name} kernels are left out.")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  set(is_x86_64 TRUE)
  set(avx512_flags -mavx2 -mfma -mf16c -mprfchw -mavx512f -mavx512bw -mavx512vl -mavx512dq)
endif()

# The instruction sets, fastest first. Each folder returns at once on other processors.
# ThreadSanitizer looks at the loops that share out work, which all kernel sets have in common.
if(NOT TW_SANITIZE STREQUAL "thread")
  add_subdirectory(isa/amx)
  add_subdirectory(isa/avx512)
  add_subdirectory(isa/avx2)
  add_subdirectory(isa/neon)
endif()

get_property(sets TARGET tw_kernels PROPERTY KERNEL_SETS)
list(TRANSFORM sets REPLACE ".+" "SET(\\0)")
list(JOIN sets "" sets)
set_source_files_properties(isa/sets.c PROPERTIES COMPILE_DEFINITIONS "TW_KERNEL_SETS=${sets}")
