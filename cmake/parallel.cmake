# The optional libraries of tensor parallelism.

# Without hwloc, ranks are not placed on NUMA nodes.
find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_library(HWLOC_LIBRARY hwloc)
if(HWLOC_INCLUDE_DIR AND HWLOC_LIBRARY)
  target_compile_definitions(tw_runtime PUBLIC TW_HAVE_HWLOC)
  target_include_directories(tw_runtime SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  target_link_libraries(tw_runtime PRIVATE ${HWLOC_LIBRARY})
endif()

# Only the command uses MPI.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(MPI COMPONENTS C QUIET)
endif()
if(MPI_C_FOUND)
  target_compile_definitions(tensorweld PRIVATE TW_HAVE_MPI)
  target_link_libraries(tensorweld PRIVATE MPI::MPI_C)
endif()

if(MPI_C_FOUND AND TW_BUILD_TESTS)
  add_executable(all_reduce benchmarks/all_reduce.c src/cli/mpi.c src/cli/fail.c)
  target_compile_definitions(all_reduce PRIVATE TW_HAVE_MPI)
  target_link_libraries(all_reduce PRIVATE tw_library MPI::MPI_C)
endif()
