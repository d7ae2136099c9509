# `cmake --install`: the programs, the protos, and the C++ client for find_package(shardattn).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS shardattn-server shardattn-load shardattn-ctl COMPONENT programs)

set(include_dir ${CMAKE_INSTALL_INCLUDEDIR}/shardattn)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardattn)
set(parts base model wire client)
foreach(part ${parts})
  set_target_properties(shardattn_${part} PROPERTIES EXPORT_NAME ${part})
  install(TARGETS shardattn_${part} EXPORT shardattn COMPONENT client)
endforeach()
add_library(shardattn::client ALIAS shardattn_client)
target_compile_features(shardattn_client INTERFACE cxx_std_23)
target_include_directories(shardattn_client INTERFACE $<INSTALL_INTERFACE:${include_dir}>)

# No public header includes generated code, so that is not installed.
foreach(property INTERFACE_INCLUDE_DIRECTORIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)
  get_target_property(folders shardattn_wire ${property})
  set_property(TARGET shardattn_wire PROPERTY ${property} "$<BUILD_INTERFACE:${folders}>")
endforeach()

install(FILES client/client.h client/local.h DESTINATION ${include_dir}/client COMPONENT client)
install(DIRECTORY base model DESTINATION ${include_dir} COMPONENT client FILES_MATCHING PATTERN *.h)
install(DIRECTORY kernels/types DESTINATION ${include_dir}/kernels COMPONENT client)
install(DIRECTORY proto/shardattn DESTINATION ${CMAKE_INSTALL_DATADIR}/shardattn/proto COMPONENT client)

write_basic_package_version_file(shardattnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/shardattnConfig.cmake ${PROJECT_BINARY_DIR}/shardattnConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT client)
install(EXPORT shardattn NAMESPACE shardattn:: FILE shardattnTargets.cmake
  DESTINATION ${package_dir} COMPONENT client)
