stretto_library(actors
  SOURCES
    heartbeat.cpp printer.cpp rank_map.cpp
    agent/agent.cpp agent/local_machine.cpp agent/warm_starts.cpp
    coordinator/agent_table.cpp coordinator/coordinator.cpp coordinator/generation.cpp
    coordinator/host_pool.cpp coordinator/independent_ranks.cpp coordinator/job_state.cpp
    coordinator/join_check.cpp coordinator/managed_coordinator.cpp coordinator/retries.cpp
    coordinator/goodput.cpp coordinator/host_roster.cpp coordinator/resizing.cpp
    coordinator/failover.cpp coordinator/root_cause.cpp
    diagnosis/loop_watcher.cpp diagnosis/outages.cpp
    diagnosis/stall_analysis.cpp diagnosis/stall_diagnoser.cpp diagnosis/straggler_detector.cpp
    external/embedded_coordinator.cpp external/external_coordinator.cpp external/rendezvous.cpp
    failover/candidate.cpp failover/follower.cpp failover/replicator.cpp
    faults/executor.cpp faults/injector.cpp faults/parse.cpp
    rank/membership.cpp rank/rank_process.cpp rank/rank_runtime.cpp
    snapshots/common_step.cpp snapshots/region.cpp snapshots/shared_regions.cpp
    snapshots/snapshot_store.cpp
  LINK stretto_launch)

# An agent keeps sitecustomize.py in its memory, and Python can import it from there only as a zip.
set(hook ${CMAKE_CURRENT_BINARY_DIR}/sitecustomize)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS agent/sitecustomize.py)
file(READ agent/sitecustomize.py text)
file(WRITE ${hook}/sitecustomize.py "${text}")
file(SHA256 ${CMAKE_CURRENT_SOURCE_DIR}/agent/sitecustomize.py digest)
if(NOT EXISTS ${hook}/${digest}.zip)
  execute_process(COMMAND ${CMAKE_COMMAND} -E tar cf ${digest}.zip --format=zip sitecustomize.py
    WORKING_DIRECTORY ${hook} COMMAND_ERROR_IS_FATAL ANY)
endif()
file(READ ${hook}/${digest}.zip bytes HEX)
string(REGEX REPLACE ".." "\\\\x\\0" bytes ${bytes})
file(CONFIGURE OUTPUT ${hook}/sitecustomize.inc CONTENT "\"@bytes@\"\n" @ONLY)
target_include_directories(stretto_actors PRIVATE ${hook})
