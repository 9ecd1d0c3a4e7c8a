add_subdirectory(../transports/tcp ${PROJECT_BINARY_DIR}/stretto/tcp)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ../*.cpp ../*.hpp)
set(script ${PROJECT_SOURCE_DIR}/cmake/build_name.cmake)
add_custom_command(OUTPUT build_name.cpp DEPENDS ${script} ${sources}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/stretto -DVERSION=${PROJECT_VERSION}
    -DOUTPUT=build_name.cpp -P ${script}
  VERBATIM)

# The job's actors and its processes: all that the `stretto` command needs, and no UCX.
stretto_library(launcher
  SOURCES
    agent.cpp coordinator.cpp heartbeat.cpp roster.cpp membership.cpp printer.cpp
    verdict.cpp roll_call.cpp guest/guest.cpp ${CMAKE_CURRENT_BINARY_DIR}/build_name.cpp
    diagnosis/investigator.cpp diagnosis/pace_watch.cpp diagnosis/scene.cpp
    faults/injector.cpp faults/parse.cpp faults/saboteur.cpp
    host_setup.cpp muster.cpp hosts/host_command.cpp hosts/host_names.cpp hosts/hostfile.cpp
    hosts/selection.cpp hosts/slurm.cpp process/briefing.cpp process/carriers.cpp
    process/agent_process.cpp process/children.cpp process/launcher.cpp process/local_machine.cpp
    process/resources.cpp process/signals.cpp process/stdio_console.cpp process/ticket.cpp
    events.cpp generation.cpp lineup.cpp retries.cpp process/shared_shelves.cpp
    process/rescue_notice.cpp snapshots/common_step.cpp snapshots/shelf.cpp
  LINK stretto_nccl_settings stretto_tcp)
target_link_libraries(stretto_launcher PRIVATE nlohmann_json::nlohmann_json)

stretto_library(actors
  SOURCES
    node.cpp own_profile.cpp guest/chair.cpp guest/notice.cpp guest/rendezvous.cpp
  LINK stretto_launcher stretto_transports)
target_sources(stretto_actors PRIVATE snapshots/keeper.cpp)

# UCX warns of a variable that it does not know.
set_source_files_properties(host_setup.cpp PROPERTIES COMPILE_DEFINITIONS
  "STRETTO_UCX_HAS_GRACE=$<IF:$<VERSION_GREATER_EQUAL:${ucx_VERSION},1.22>,true,false>")
