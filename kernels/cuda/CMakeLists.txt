# CuTe comes from NVIDIA's Python package, of which only the headers are used.
set(cutlass_version 4.2.0.0)
set(cutlass_dir ${PROJECT_BINARY_DIR}/cutlass-${cutlass_version})
if(NOT EXISTS ${cutlass_dir})
  find_package(Python3 REQUIRED)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -m pip install --quiet --disable-pip-version-check --no-deps --no-compile
            --target ${cutlass_dir} nvidia-cutlass==${cutlass_version}
    COMMAND_ERROR_IS_FATAL ANY)
endif()

set(CMAKE_UNITY_BUILD OFF)  # These files are small so that they compile in parallel.
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
set(fast_math --prec-div=false --ftz=true)

# wgmma exists only in sm_90a, whatever else is built.
add_library(shardattn_hopper OBJECT
  hopper/latent.cu hopper/prefill_bfloat16.cu hopper/prefill_expanded.cu hopper/prefill_float16.cu hopper/prefill_float8.cu
  hopper/prefill_mixed.cu)
set_target_properties(shardattn_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(shardattn_hopper PRIVATE ${fast_math} "-gencode=arch=compute_90a,code=sm_90a")
option(SHARDATTN_RACECHECK "Make the Hopper kernels' barriers ones that compute-sanitizer can follow" OFF)
target_compile_definitions(shardattn_hopper PRIVATE $<$<BOOL:${SHARDATTN_RACECHECK}>:SHARDATTN_RACECHECK>)
target_include_directories(shardattn_hopper SYSTEM PRIVATE ${cutlass_dir}/cutlass_library/source/include)

set(fast_sources
  cascade.cu decode/bfloat16.cu decode/coded.cu decode/float16.cu decode/float8.cu decode/latent.cu decode/mixed.cu
  decode/q4_0.cu decode/q8_0.cu join.cu merge.cu stage_queries.cu)
add_library(shardattn_cuda STATIC
  ${fast_sources} pages.cu $<TARGET_OBJECTS:shardattn_hopper>
  catalog.cc cuda_device.cc cuda_pool.cc hopper/tensor_maps.cc mirror.cc plan_cache.cc routing.cc)
set_source_files_properties(${fast_sources} PROPERTIES COMPILE_OPTIONS "${fast_math}")
set_source_files_properties(pages.cu PROPERTIES COMPILE_OPTIONS --fmad=false)  # See kernels/formats.h.
target_link_libraries(shardattn_cuda PUBLIC shardattn_kernels CUDA::cudart_static)
