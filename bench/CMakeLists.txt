if(SHARDATTN_CUDA)
  add_executable(gpu-kernels-bench gpu_kernels.cc)
  target_link_libraries(gpu-kernels-bench PRIVATE shardattn_test_support shardattn_cuda)
endif()
