add_subdirectory(kernels)

add_library(tw_test_helpers STATIC helpers.c)
target_link_libraries(tw_test_helpers PUBLIC tw_api ${CMOCKA_LIBRARY})
target_compile_definitions(tw_test_helpers PUBLIC SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")

foreach(subject allocation draft dtype engine extend host layout mutation quantised run sizes stores system team
                text verify without_libraries)
  add_executable(test_${subject} test_${subject}.c)
  target_link_libraries(test_${subject} PRIVATE tw_test_helpers)
  add_test(NAME ${subject} COMMAND test_${subject})
  set_tests_properties(${subject} PROPERTIES TIMEOUT 300) # a deadlock fails, and does not hang
endforeach()

add_subdirectory(ranks)

# What ThreadSanitizer runs.
add_custom_target(threaded_tests DEPENDS test_ranks_collectives test_ranks_failures
                                         test_ranks_fusions test_ranks_sharding)

target_sources(test_without_libraries PRIVATE ${PROJECT_SOURCE_DIR}/src/import/pt2/absent.c)

foreach(function malloc calloc realloc aligned_alloc free mmap munmap pthread_create)
  target_link_options(test_allocation PRIVATE LINKER:--wrap=${function})
endforeach()
