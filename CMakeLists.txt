cmake_minimum_required(VERSION 3.18)
project(tensorweld VERSION 0.1.0 LANGUAGES C)

option(TW_BUILD_TESTS "Build the C tests, which need cmocka" OFF)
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

find_package(Threads REQUIRED)

add_library(tw_base STATIC src/base/dtype.c src/base/tensor.c)
target_include_directories(tw_base PUBLIC include src)
target_link_libraries(tw_base PUBLIC m)
add_subdirectory(src/kernels)

if(TW_BUILD_TESTS)
  enable_testing()
  find_library(CMOCKA_LIBRARY cmocka REQUIRED)
  add_subdirectory(tests/c/kernels)
endif()
