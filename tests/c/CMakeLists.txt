add_subdirectory(kernels)

add_library(tw_test_helpers STATIC helpers.c)
target_link_libraries(tw_test_helpers PUBLIC tw_library ${CMOCKA_LIBRARY})
target_compile_definitions(tw_test_helpers PUBLIC SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")

foreach(subject allocation builder chains dtype engine extend generate generator host layout
                mutation quantised rounding run sampler scheduler sizes stores system thread_pool
                text verify weights without_libraries)
  add_executable(test_${subject} test_${subject}.c)
  target_link_libraries(test_${subject} PRIVATE tw_test_helpers)
  add_test(NAME ${subject} COMMAND test_${subject})
  set_tests_properties(${subject} PROPERTIES TIMEOUT 300) # a deadlock fails, and does not hang
endforeach()

add_subdirectory(cost)
add_subdirectory(ranks)

# An emulator takes minutes over these.
set_property(TEST allocation generator mutation APPEND PROPERTY LABELS long)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(test_thread_pool PRIVATE UNDER_EMULATOR)
endif()

# An older processor must get the kernels that it can run, and meet no other's instructions.
function(test_on processor kernels)
  foreach(subject engine quantised run)
    add_test(NAME ${processor}_${subject}
             COMMAND ${QEMU_X86} -cpu ${processor} $<TARGET_FILE:test_${subject}>)
  endforeach()
  add_test(NAME ${processor}_kernels
           COMMAND ${QEMU_X86} -cpu ${processor} $<TARGET_FILE:tensorweld> --version)
  set_tests_properties(${processor}_kernels PROPERTIES PASS_REGULAR_EXPRESSION "sets: ${kernels}")
endfunction()

find_program(QEMU_X86 qemu-x86_64)
if(QEMU_X86 AND TARGET tw_kernels_avx2 AND NOT TW_SANITIZE)
  test_on(Haswell avx2)
  test_on(qemu64 reference)
endif()

# What ThreadSanitizer runs.
add_custom_target(threaded_tests DEPENDS test_ranks_collectives test_ranks_failures
                                         test_ranks_fusions test_ranks_sharding)

target_sources(test_without_libraries PRIVATE ${PROJECT_SOURCE_DIR}/src/import/pt2/absent.c)

foreach(function malloc calloc realloc aligned_alloc strdup strndup free mmap munmap pthread_create)
  target_link_options(test_allocation PRIVATE LINKER:--wrap=${function})
endforeach()
