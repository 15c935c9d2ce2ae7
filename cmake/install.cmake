# The installed library, with its headers, package files, command and manual.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Adds to `layers` our own libraries that `target` links, and to `externals` those of the system.
function(collect_libraries target)
  if(TARGET ${target})
    get_target_property(type ${target} TYPE)
    get_target_property(imported ${target} IMPORTED)
    get_target_property(linked ${target} INTERFACE_LINK_LIBRARIES)
    if(imported AND NOT type STREQUAL INTERFACE_LIBRARY)
      get_target_property(location ${target} LOCATION)
      list(APPEND externals ${location})
    elseif(type STREQUAL STATIC_LIBRARY)
      list(APPEND layers ${target})
    endif()
    foreach(each IN LISTS linked)
      string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" each "${each}")
      if(each AND NOT each IN_LIST layers AND NOT each MATCHES "^::@")
        collect_libraries(${each})
      endif()
    endforeach()
  else()
    list(APPEND externals ${target})
  endif()
  set(layers ${layers} PARENT_SCOPE)
  set(externals ${externals} PARENT_SCOPE)
endfunction()

collect_libraries(tw_library)
list(REMOVE_DUPLICATES externals)

# The layers become one object, in which all but the public API is local. So the static library
# hides its internals as the shared one does.
list(TRANSFORM layers REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
add_custom_command(
  OUTPUT tensorweld.o
  COMMAND ${CMAKE_LINKER} -r -o tensorweld.o --whole-archive ${archives}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden tensorweld.o
  DEPENDS ${layers}
  VERBATIM)
add_custom_target(tw_object DEPENDS tensorweld.o)

foreach(kind shared static)
  string(TOUPPER ${kind} type)
  add_library(tensorweld_${kind} ${type} ${PROJECT_BINARY_DIR}/tensorweld.o)
  add_dependencies(tensorweld_${kind} tw_object)
  set_target_properties(tensorweld_${kind} PROPERTIES OUTPUT_NAME tensorweld LINKER_LANGUAGE C)
  target_link_libraries(tensorweld_${kind} PRIVATE ${externals})
  target_include_directories(tensorweld_${kind} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

# Before 1.0, each minor version may break the ABI.
set_target_properties(tensorweld_shared PROPERTIES EXPORT_NAME tensorweld
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(tensorweld_static PROPERTIES EXPORT_NAME static)

install(TARGETS tensorweld)
install(TARGETS tensorweld_shared tensorweld_static EXPORT tensorweld)
install(DIRECTORY include/tensorweld TYPE INCLUDE)
install(FILES docs/tensorweld.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorweld)
install(EXPORT tensorweld NAMESPACE tensorweld:: FILE tensorweld-config.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(tensorweld-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorweld-config-version.cmake DESTINATION ${package_folder})

# Its paths start from its own folder, so that they hold for any `cmake --install --prefix`.
file(RELATIVE_PATH headers_from_libraries
     ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM externals REPLACE "^(.*)/lib([^/.]+)\\.[^/]*$" "-L\\1 -l\\2" OUTPUT_VARIABLE flags)
list(TRANSFORM flags REPLACE "^[^-/].*" "-l\\0")
list(JOIN flags " " private_flags)
configure_file(cmake/tensorweld.pc.in tensorweld.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorweld.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
