set(generated_dir ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
set(protos shardattn/v1/attention shardattn/v1/common shardattn/v1/merge shardattn/v1/shard grpc/health/v1/health)
list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE proto_files)
list(TRANSFORM protos PREPEND ${generated_dir}/)
list(TRANSFORM protos APPEND .pb.cc OUTPUT_VARIABLE generated_sources)
list(TRANSFORM protos APPEND .pb.h OUTPUT_VARIABLE generated_headers)
add_custom_command(
  OUTPUT ${generated_sources} ${generated_headers}
  COMMAND protobuf::protoc --cpp_out=${generated_dir} ${proto_files}
  DEPENDS ${proto_files}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_source_files_properties(${generated_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Their names clash.

find_package(OpenSSL REQUIRED)

add_library(shardattn_wire STATIC
  ${generated_sources}
  wire/address.cc wire/call_stream.cc wire/credentials.cc wire/event_loop.cc wire/fields.cc wire/frame.cc
  wire/grpc.cc wire/merges.cc wire/messages.cc wire/peer.cc wire/pem.cc wire/region.cc wire/secret_file.cc
  wire/sequences.cc wire/status.cc wire/token_file.cc)
target_include_directories(shardattn_wire SYSTEM PUBLIC ${generated_dir})
target_link_libraries(shardattn_wire
  PUBLIC shardattn_model gRPC::grpc++ protobuf::libprotobuf absl::random_random absl::synchronization absl::time
  PRIVATE OpenSSL::SSL)
