# The package that find_package(stretto) finds. Libraries and programs install themselves, through
# the functions of targets.cmake.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/stretto)

add_library(stretto_all INTERFACE)
add_library(stretto::stretto ALIAS stretto_all)
set_target_properties(stretto_all PROPERTIES EXPORT_NAME stretto)
target_link_libraries(stretto_all INTERFACE stretto_training)
target_compile_features(stretto_all INTERFACE cxx_std_20)
install(TARGETS stretto_all EXPORT stretto-targets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT stretto-targets NAMESPACE stretto:: DESTINATION ${package_folder})

set(public_headers stretto/stretto.hpp)
if(TARGET stretto_testing)
  list(APPEND public_headers stretto/testing.hpp)
  install(EXPORT stretto-testing NAMESPACE stretto:: DESTINATION ${package_folder})
endif()
install(CODE "
  set(source [[${PROJECT_SOURCE_DIR}]])
  set(headers ${public_headers})
  set(destination [[${CMAKE_INSTALL_INCLUDEDIR}]])
  cmake_path(ABSOLUTE_PATH destination BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}\")
  include([[${CMAKE_CURRENT_LIST_DIR}/install_headers.cmake]])")

configure_package_config_file(cmake/stretto-config.cmake.in package/stretto-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_BINDIR)
write_basic_package_version_file(package/stretto-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/package/stretto-config.cmake
  ${PROJECT_BINARY_DIR}/package/stretto-config-version.cmake
  cmake/command_path.cmake cmake/libraries.cmake cmake/torch.cmake
  DESTINATION ${package_folder})
