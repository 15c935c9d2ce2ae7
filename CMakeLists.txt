cmake_minimum_required(VERSION 3.18)
project(tensorweld VERSION 0.1.0 LANGUAGES C)

option(TW_BUILD_TESTS "Build the C tests, which need cmocka" OFF)
option(TW_BUILD_PYTHON "Build the Python extension" OFF)
option(TW_BUILD_FUZZERS "Build the libFuzzer targets, which need Clang" OFF)
option(TW_WITH_PT2 "Look for Jansson and libzip, which read .pt2 and safetensors files" ON)
option(TW_WERROR "Treat warnings as errors" OFF)
set(TW_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Contraction would fuse a multiply with an add, and so drop a rounding that the graph has.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE)
if(TW_WERROR)
  add_compile_options(-Werror)
endif()
if(TW_SANITIZE)
  add_compile_options(-fsanitize=${TW_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TW_SANITIZE})
endif()

if(TW_BUILD_FUZZERS)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
include(cmake/optional_libraries.cmake)

# One library for each layer, linked to the layers that it may use.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.c)
  list(FILTER sources EXCLUDE REGEX "/src/import/pt2/") # it has optional libraries of its own
  add_library(tw_${name} STATIC ${sources})
  target_link_libraries(tw_${name} PUBLIC ${ARGN})
endfunction()

add_layer(base m)
target_include_directories(tw_base PUBLIC include src)
add_subdirectory(src/kernels)
add_layer(ir tw_base)
add_layer(import tw_ir)
add_subdirectory(src/import/pt2)
add_layer(cost tw_ir)
add_layer(rewrite tw_ir)
add_layer(symbolic tw_rewrite)
add_layer(passes tw_import tw_rewrite)
add_layer(comm tw_kernels)
add_layer(rounding tw_kernels)
add_layer(runtime tw_ir tw_comm tw_rounding Threads::Threads)
add_layer(engine tw_pt2 tw_cost tw_passes tw_runtime)
target_compile_definitions(tw_engine PRIVATE TW_VERSION="${PROJECT_VERSION}")
add_layer(generate tw_engine)
add_layer(check tw_engine tw_symbolic)
add_layer(emit tw_engine tw_symbolic)
add_layer(report tw_engine)
add_layer(estimate tw_report)
add_layer(suggest tw_estimate tw_emit)
add_library(tw_library INTERFACE)
target_link_libraries(tw_library INTERFACE tw_generate tw_check tw_suggest)

# Builds the files that match the patterns into a layer, as the table `symbol`.
function(embed_files layer symbol)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  add_custom_command(
    OUTPUT ${layer}_files.c
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DROOT=${PROJECT_SOURCE_DIR} -DSYMBOL=${symbol}
            -DOUTPUT=${layer}_files.c -P ${PROJECT_SOURCE_DIR}/cmake/embed_files.cmake
    DEPENDS ${files} cmake/embed_files.cmake
    VERBATIM)
  target_sources(tw_${layer} PRIVATE ${layer}_files.c)
endfunction()

embed_files(passes TW_BUILTIN_RULES rules/*.rules rules/dialects/*.rules)
embed_files(rewrite TW_BUILTIN_DEFINITIONS definitions/*.rules)
embed_files(emit TW_TRITON_HELPERS src/emit/helpers.py)
embed_files(cost TW_BUILTIN_DEVICES devices/*.device)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
if(TW_BUILD_PYTHON)
  # CPython's stable ABI from 3.10 on, and no PyTorch headers: one wheel serves all their versions.
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  target_compile_definitions(Python3::Module INTERFACE Py_LIMITED_API=0x030A0000)
  add_subdirectory(python/extension)
endif()
if(TW_BUILD_PYTHON AND NOT TW_HAVE_PT2)
  add_subdirectory(python/stdlib)
else()
  add_executable(tensorweld ${cli_sources})
  target_link_libraries(tensorweld PRIVATE tw_library tw_jansson)
endif()
include(cmake/parallel.cmake)

if(NOT TW_BUILD_PYTHON)
  include(cmake/install.cmake)
  add_executable(decode examples/decode/decode.c)
  target_link_libraries(decode PRIVATE tensorweld_static)
elseif(TW_HAVE_PT2)
  install(TARGETS tensorweld DESTINATION tensorweld/bin)
endif()

if(TW_BUILD_TESTS)
  enable_testing()
  find_library(CMOCKA_LIBRARY cmocka REQUIRED)
  add_subdirectory(tests/c)
endif()
if((TW_BUILD_TESTS AND TW_WITH_PT2) OR TW_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
