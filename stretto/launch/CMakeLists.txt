file(GLOB_RECURSE sources CONFIGURE_DEPENDS ../*.[ch]pp ${PROJECT_SOURCE_DIR}/apps/*.[ch]pp)
set(script ${PROJECT_SOURCE_DIR}/cmake/build_name.cmake)
add_custom_command(OUTPUT build_name.cpp DEPENDS ${script} ${sources}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DVERSION=${PROJECT_VERSION}
    -DOUTPUT=build_name.cpp -P ${script}
  VERBATIM)

stretto_library(launch
  SOURCES
    ${CMAKE_CURRENT_BINARY_DIR}/build_name.cpp
    console/events.cpp console/stdio_console.cpp
    hosts/host_command.cpp hosts/host_names.cpp hosts/host_setup.cpp hosts/hostfile.cpp
    hosts/own_profile.cpp hosts/resources.cpp hosts/selection.cpp hosts/slurm.cpp
    process/agent_processes.cpp process/children.cpp
    process/rescue_report.cpp process/signals.cpp
    rendezvous/agent_config.cpp rendezvous/credentials.cpp rendezvous/external_rank.cpp
    rendezvous/rendezvous_file.cpp rendezvous/store_rendezvous.cpp
  LINK stretto_transports)

# UCX warns of a variable that it does not know.
set_source_files_properties(hosts/host_setup.cpp PROPERTIES COMPILE_DEFINITIONS
  "STRETTO_UCX_HAS_GRACE=$<IF:$<VERSION_GREATER_EQUAL:${ucx_VERSION},1.22>,true,false>")
