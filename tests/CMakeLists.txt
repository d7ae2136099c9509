find_package(GTest REQUIRED)
include(GoogleTest)

add_library(shardattn_test_support STATIC support/paged_batch.cc support/rig.cc)
target_link_libraries(shardattn_test_support PUBLIC shardattn_kernels shardattn_reference)

# What a user would generate from the protos, so that tests can call and imitate the services as a stranger does.
set(generated_dir ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
set(protos shardattn/v1/attention shardattn/v1/merge shardattn/v1/shard grpc/health/v1/health)
list(TRANSFORM protos REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/proto/\\1.proto" OUTPUT_VARIABLE proto_files)
list(TRANSFORM protos REPLACE "(.+)" "${generated_dir}/\\1.grpc.pb.cc" OUTPUT_VARIABLE stub_sources)
add_custom_command(
  OUTPUT ${stub_sources}
  COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR}/proto --grpc_out=${generated_dir}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${proto_files}
  DEPENDS ${proto_files})
add_library(shardattn_stock_stubs STATIC ${stub_sources})
target_compile_options(shardattn_stock_stubs PRIVATE -O0)
target_include_directories(shardattn_stock_stubs SYSTEM PUBLIC ${generated_dir})
target_link_libraries(shardattn_stock_stubs PUBLIC shardattn_wire)

function(shardattn_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} shardattn_test_support GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

shardattn_test(kernels-test SOURCES
  kernels/attention_test.cc kernels/formats_test.cc kernels/merge_test.cc kernels/planner_test.cc
  kernels/sharing_test.cc kernels/sweep_test.cc kernels/variants_test.cc)
if(SHARDATTN_CUDA)
  target_sources(kernels-test PRIVATE kernels/routing_test.cc)
  target_link_libraries(kernels-test PRIVATE shardattn_cuda)
endif()

shardattn_test(core-test LIBRARIES shardattn_server_core SOURCES
  base/arena_test.cc model/pieces_test.cc server/coverage_test.cc server/device_failure_test.cc server/merge_service_test.cc
  server/sequences_test.cc server/shard_test.cc server/span_map_test.cc)

shardattn_test(service-test LIBRARIES shardattn_client shardattn_server shardattn_stock_stubs SOURCES
  client/client_test.cc proto/frame_test.cc service/exchange_test.cc service/faults_test.cc
  service/formats_test.cc service/limits_test.cc
  service/merge_rpc_test.cc service/process_test.cc service/sequences_test.cc service/stock_stub_test.cc
  service/variants_test.cc)
add_dependencies(service-test shardattn-server)
if(SHARDATTN_CUDA)
  target_sources(service-test PRIVATE client/gpu_tensors_test.cc)
  target_link_libraries(service-test PRIVATE CUDA::cudart_static)
endif()

add_subdirectory(fuzz)
add_subdirectory(load)
add_subdirectory(simulation)
add_subdirectory(operate)
