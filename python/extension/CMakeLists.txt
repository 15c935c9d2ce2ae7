# CPython's stable ABI from 3.10 on, and no PyTorch headers: one wheel serves all their versions.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB sources CONFIGURE_DEPENDS *.c)
Python3_add_library(_native MODULE ${sources})
set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(_native PRIVATE tw_api ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION tensorweld)
