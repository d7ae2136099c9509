add_library(shardattn_server_core STATIC
  cache/held_sequence.cc cache/paged_cache.cc cache/span_map.cc
  exchange/exchange.cc exchange/gathering.cc
  merge/catalog.cc merge/coverage.cc merge/fan_out.cc merge/merge_service.cc merge/merger.cc merge/move.cc
  merge/placement.cc merge/search.cc merge/sequences.cc merge/shard_set.cc merge/steward.cc merge/whereabouts.cc
  metrics/nvtx.cc
  shard/attend_job.cc shard/device_queue.cc shard/fetch_job.cc shard/local_shard.cc)
# The unchecked simulation links its own in place of this one.
set_source_files_properties(merge/coverage.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(shardattn_server_core PUBLIC shardattn_kernels shardattn_model)
if(SHARDATTN_CUDA)
  target_compile_definitions(shardattn_server_core PUBLIC SHARDATTN_NVTX)
  target_link_libraries(shardattn_server_core PRIVATE CUDA::nvtx3)
endif()

add_library(shardattn_server STATIC
  metrics/endpoint.cc metrics/exposition.cc metrics/gauges.cc metrics/logs.cc metrics/registry.cc
  rpc/access.cc rpc/attention_rpcs.cc rpc/discovery.cc rpc/health.cc rpc/listener.cc rpc/merge_rpcs.cc
  rpc/remote_shard.cc rpc/server_call.cc rpc/shard_rpcs.cc rpc/stream_region.cc rpc/stream_server.cc server.cc)
target_link_libraries(shardattn_server
  PUBLIC shardattn_server_core shardattn_wire gRPC::grpc++_reflection prometheus-cpp::core spdlog::spdlog
  PRIVATE civetweb::civetweb nlohmann_json::nlohmann_json)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65)
  target_link_libraries(shardattn_server PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()

add_executable(shardattn-server main.cc)
target_link_libraries(shardattn-server PRIVATE shardattn_server absl::flags_parse)
