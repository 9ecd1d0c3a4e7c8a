# Finds the Python to build the package for, and has its PyTorch be the LibTorch that is found.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# pip hides what is installed from a build, by these variables. But a module only works with the
# PyTorch that it was compiled against, so that must be the installed one, if there is any.
set(torch_package "")
foreach(uncover "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE" "")
  if(NOT torch_package)
    execute_process(
      COMMAND ${CMAKE_COMMAND} -E env ${uncover} ${Python_EXECUTABLE} -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
if(NOT torch_package)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch: install that first")
endif()
set(STRETTO_TORCH_PACKAGE "${torch_package}" CACHE INTERNAL "")

# A wheel has LibTorch inside it. conda has it, and the other libraries, in the environment's root.
get_filename_component(environment "${torch_package}/../../../.." ABSOLUTE)
if(EXISTS "${torch_package}/include/ATen")
  set(CMAKE_PREFIX_PATH "${torch_package}" ${CMAKE_PREFIX_PATH} "${environment}")
else()
  list(PREPEND CMAKE_PREFIX_PATH "${environment}")
endif()
