find_package(GTest REQUIRED)
include(GoogleTest)

add_library(shardattn_test_support STATIC support/rig.cc)
target_link_libraries(shardattn_test_support PUBLIC shardattn_kernels shardattn_reference)

function(shardattn_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} shardattn_test_support GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

shardattn_test(kernels-test SOURCES
  kernels/attention_test.cc kernels/merge_test.cc kernels/planner_test.cc kernels/sweep_test.cc)
