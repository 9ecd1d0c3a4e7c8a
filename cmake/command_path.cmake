# Tells stretto::testing where the `stretto` command is. An installed Stretto can be moved, so that
# is known only to the build that uses it: each of its programs compiles one line that holds the path.
function(stretto_command_source variable command)
  set(source ${CMAKE_BINARY_DIR}/stretto_command_path.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT
    "namespace stretto::detail::inline test_jobs {\nconst char* command_path() { return R\"path(@command@)path\"; }\n}\n")
  set(${variable} ${source} PARENT_SCOPE)
endfunction()
