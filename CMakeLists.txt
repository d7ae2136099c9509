cmake_minimum_required(VERSION 4.4)
project(shardattn VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "shardattn needs GCC 16, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in CXX.")
endif()

# pip asks no questions, so there the server gets CUDA if this machine can both build and use it.
set(cuda_by_default OFF)
if(SKBUILD AND EXISTS /dev/nvidiactl)
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
  if(CMAKE_CUDA_COMPILER)
    set(cuda_by_default ON)
  endif()
endif()

option(SHARDATTN_CUDA "Build the CUDA backend" ${cuda_by_default})
option(SHARDATTN_PYTHON "Build the Python package" OFF)
option(SHARDATTN_TESTS "Build the tests and benchmarks" ON)
# Most of a file's time goes on its headers, so compiling a target's files together halves the build.
option(CMAKE_UNITY_BUILD "Compile several C++ files at once" ON)
set(SHARDATTN_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CUDA_STANDARD 20)  # nvcc 13.0 has no later one. It also binds the headers that kernels include.
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # So that ccache serves a build in another folder.
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Debian's Abseil includes <ciso646>, which has a #warning. In a unity build GCC takes each file for a header.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-cpp>"
  $<$<AND:$<BOOL:${CMAKE_UNITY_BUILD}>,$<COMPILE_LANG_AND_ID:CXX,GNU>>:-Wno-subobject-linkage>)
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
    if(cuda_by_default)
      set(CMAKE_CUDA_ARCHITECTURES native)
    else()
      set(CMAKE_CUDA_ARCHITECTURES 90)
    endif()
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  # nvcc's host compiler may be an older GCC, whose libstdc++ must not be the one that is linked.
  set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES ${CUDAToolkit_LIBRARY_DIR})
endif()

include(cmake/Dependencies.cmake)

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(model)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)
if(SHARDATTN_PYTHON)
  add_subdirectory(client/python)
endif()
include(cmake/Install.cmake)

if(SHARDATTN_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  if(SHARDATTN_PYTHON)
    add_subdirectory(tests/python)
  endif()
endif()
