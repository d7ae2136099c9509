cmake_minimum_required(VERSION 3.25)
project(shardattn VERSION 0.1.0 LANGUAGES CXX)

option(SHARDATTN_CUDA "Build the CUDA backend" OFF)
option(SHARDATTN_TESTS "Build the tests and benchmarks" ON)
set(SHARDATTN_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
include_directories(${PROJECT_SOURCE_DIR})

# A packed program finds its libraries beside it. Unlike RUNPATH, RPATH also serves their own dependencies.
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib")
add_link_options(LINKER:--disable-new-dtags,--as-needed)

if(SHARDATTN_SANITIZE)
  add_compile_options(-fsanitize=${SHARDATTN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SHARDATTN_SANITIZE})
endif()

if(SHARDATTN_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.1 REQUIRED)
endif()

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)

add_subdirectory(base)
add_subdirectory(kernels)

if(SHARDATTN_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
