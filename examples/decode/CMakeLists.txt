cmake_minimum_required(VERSION 3.18)
project(decode LANGUAGES C)

find_package(tensorweld 0.1 REQUIRED)

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE tensorweld::tensorweld)

add_executable(decode_static decode.c)
target_link_libraries(decode_static PRIVATE tensorweld::static)
