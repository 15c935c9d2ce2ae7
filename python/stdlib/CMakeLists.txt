# Without Jansson and libzip, the package reads files through Python's standard library.
add_library(tw_stdlib STATIC calls.c json.c zip_file.c)
target_include_directories(tw_stdlib PUBLIC .)
target_compile_definitions(tw_stdlib INTERFACE TW_HAVE_JANSSON)
target_link_libraries(tw_stdlib PRIVATE tw_base Python3::Module)

# The command is then a module, which a script runs.
Python3_add_library(tensorweld MODULE command.c ${cli_sources})
set_target_properties(tensorweld PROPERTIES OUTPUT_NAME _command SUFFIX .abi3.so)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/cli/main.c PROPERTIES
  COMPILE_DEFINITIONS main=command_main COMPILE_OPTIONS -Wno-missing-prototypes)
target_link_libraries(tensorweld PRIVATE tw_library)
install(TARGETS tensorweld LIBRARY DESTINATION tensorweld)
install(FILES hosted.py DESTINATION tensorweld/bin)
