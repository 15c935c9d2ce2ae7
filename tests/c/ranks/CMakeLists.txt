add_library(tw_test_ranks STATIC ranks.c sockets.c)
target_include_directories(tw_test_ranks PUBLIC ..)
target_link_libraries(tw_test_ranks PUBLIC tw_test_helpers)

foreach(subject collectives failures fusions sharding)
  add_executable(test_ranks_${subject} test_${subject}.c)
  target_link_libraries(test_ranks_${subject} PRIVATE tw_test_ranks)
  add_test(NAME ranks_${subject} COMMAND test_ranks_${subject})
  set_tests_properties(ranks_${subject} PROPERTIES TIMEOUT 300)
endforeach()

# What ThreadSanitizer runs.
add_custom_target(threaded_tests DEPENDS test_team test_ranks_collectives test_ranks_fusions
                                         test_ranks_sharding)
