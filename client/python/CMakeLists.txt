# The package is put together in python/shardattn of the build folder, from where it can be imported.
set(package_dir ${PROJECT_BINARY_DIR}/python/shardattn)

nanobind_add_module(shardattn_python NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN shardattn NOMINSIZE
  arguments.cc array.cc attend.cc blocking.cc client.cc errors.cc future.cc library.cc merge.cc module.cc
  records.cc result.cc sequences.cc)
target_link_libraries(shardattn_python PRIVATE shardattn_client)
set_source_files_properties(module.cc PROPERTIES COMPILE_DEFINITIONS SHARDATTN_VERSION="${PROJECT_VERSION}")
set_target_properties(shardattn_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package_dir})
# grpcio and PyTorch bring other releases of gRPC, Abseil, Protocol Buffers and libstdc++ into the process.
# With a libstdc++ of its own, it must hand no iostream to a shared library.
set(self_contained -static-libstdc++ LINKER:--exclude-libs,ALL)
target_link_options(shardattn_python PRIVATE ${self_contained})
if(SKBUILD)
  # No manylinux has the libstdc++ of GCC 16.
  target_link_options(shardattn-server PRIVATE ${self_contained})
endif()
add_dependencies(shardattn_python shardattn-server)

file(GLOB sources CONFIGURE_DEPENDS shardattn/*)
file(MAKE_DIRECTORY ${package_dir})
foreach(source ${sources} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/shardattn-server)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package_dir}/${name} SYMBOLIC)
endforeach()

install(TARGETS shardattn_python shardattn-server DESTINATION shardattn COMPONENT python EXCLUDE_FROM_ALL)

if(SHARDATTN_TESTS)
  add_executable(python-calls-bench bench/cpp_calls.cc)
  target_link_libraries(python-calls-bench PRIVATE shardattn_client)
endif()
