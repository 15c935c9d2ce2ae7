# The libraries that reading files needs. Each is a target that is empty if it was not found, so that
# a build with only a C compiler succeeds. The Python package then uses Python's own modules, and any
# other build names the package when the feature is used.

function(find_optional_library name header loss)
  string(TOUPPER ${name} upper)
  add_library(tw_${name} INTERFACE)
  if(TW_WITH_PT2)
    find_path(${upper}_INCLUDE_DIR ${header})
    find_library(${upper}_LIBRARY ${name})
  endif()
  if(TW_WITH_PT2 AND ${upper}_INCLUDE_DIR AND ${upper}_LIBRARY)
    target_include_directories(tw_${name} SYSTEM INTERFACE ${${upper}_INCLUDE_DIR})
    target_link_libraries(tw_${name} INTERFACE ${${upper}_LIBRARY})
    target_compile_definitions(tw_${name} INTERFACE TW_HAVE_${upper})
    set(TW_HAVE_${upper} ON PARENT_SCOPE)
  elseif(TW_WITH_PT2 AND NOT TW_BUILD_PYTHON)
    message(WARNING "lib${name} was not found, so ${loss}")
  endif()
endfunction()

find_optional_library(jansson jansson.h "this build will not read .pt2 and safetensors files")
find_optional_library(zip zip.h "this build will not read .pt2 files")
find_optional_library(z zlib.h "this build will not read .pt2 files")
find_optional_library(deflate libdeflate.h "the checksums of .pt2 files will take longer")
if(TW_HAVE_JANSSON AND TW_HAVE_ZIP AND TW_HAVE_Z)
  set(TW_HAVE_PT2 ON)
endif()
