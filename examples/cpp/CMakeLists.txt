cmake_minimum_required(VERSION 4.4)
project(shardattn_example LANGUAGES CXX)

find_package(shardattn 0.1 REQUIRED)

add_executable(decode decode.cc)
target_link_libraries(decode PRIVATE shardattn::client)
