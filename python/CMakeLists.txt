# The Python packages, laid out in python/ of the build folder.

# A wheel has pybind11's headers among its own, and those are the ones that its LibTorch was built on.
if(NOT EXISTS "${stretto_torch_root}/include/pybind11/pybind11.h")
  find_package(pybind11 3 CONFIG REQUIRED)
endif()
find_library(STRETTO_TORCH_PYTHON torch_python REQUIRED HINTS "${stretto_torch_root}/lib")

set(package ${CMAKE_CURRENT_BINARY_DIR}/_stretto)
Python_add_library(stretto_python MODULE WITH_SOABI)
stretto_configure(stretto_python PRIVATE TORCH
  SOURCES
    native/bind_actors.cpp native/bind_backend.cpp native/bind_engine.cpp native/bind_shards.cpp
    native/interpreter.cpp native/module.cpp native/module_proxy.cpp native/portable_values.cpp
    native/python_actor.cpp native/python_updater.cpp
  LINK stretto_training $<TARGET_NAME_IF_EXISTS:pybind11::headers> ${STRETTO_TORCH_PYTHON})
set_target_properties(stretto_python PROPERTIES OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH_USE_LINK_PATH ON)
# -fvisibility would need a precompiled header of its own. PyTorch has another fmt in the process.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__native; local: *; };\n")
target_link_options(stretto_python PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
target_compile_options(stretto_python PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-attributes>)
add_dependencies(programs stretto_python)

file(CONFIGURE OUTPUT ${package}/_built.py
  CONTENT "VERSION = \"${PROJECT_VERSION}\"\nTORCH = \"${stretto_torch_version}\"\n")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py *.pyi py.typed)
list(FILTER sources EXCLUDE REGEX "^_stretto_command/")
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source}
    SYMBOLIC)
endforeach()

# So that PyTorch finds the back end, and pytest the plug-in, in the build folder too. A wheel has
# this from pyproject.toml.
file(CONFIGURE OUTPUT stretto_backend-0.dist-info/METADATA
  CONTENT "Metadata-Version: 2.1\nName: stretto-backend\nVersion: 0\n")
file(CONFIGURE OUTPUT stretto_backend-0.dist-info/entry_points.txt
  CONTENT "[torch.distributed.backends]\nstretto = _stretto.backend:register\n\
[pytest11]\nstretto = _stretto_pytest\n")

# What a wheel holds beside the sources. `cmake --install` leaves it out unless asked.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS stretto_python LIBRARY DESTINATION _stretto ${in_wheel})
install(FILES ${package}/_built.py DESTINATION _stretto ${in_wheel})
install(TARGETS stretto stretto-probe stretto-rank RUNTIME DESTINATION _stretto/bin ${in_wheel})
