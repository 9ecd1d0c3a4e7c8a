stretto_library(actors
  SOURCES
    heartbeat.cpp printer.cpp rank_map.cpp
    agent/agent.cpp agent/local_machine.cpp
    coordinator/agent_table.cpp coordinator/coordinator.cpp coordinator/generation.cpp
    coordinator/host_pool.cpp coordinator/independent_ranks.cpp coordinator/job_state.cpp
    coordinator/join_check.cpp coordinator/managed_coordinator.cpp coordinator/retries.cpp
    coordinator/goodput.cpp coordinator/host_roster.cpp coordinator/resizing.cpp
    coordinator/root_cause.cpp
    diagnosis/loop_watcher.cpp
    diagnosis/stall_analysis.cpp diagnosis/stall_diagnoser.cpp diagnosis/straggler_detector.cpp
    external/embedded_coordinator.cpp external/external_coordinator.cpp external/rendezvous.cpp
    faults/executor.cpp faults/injector.cpp faults/parse.cpp
    rank/membership.cpp rank/rank_process.cpp rank/rank_runtime.cpp
    snapshots/common_step.cpp snapshots/region.cpp snapshots/shared_regions.cpp
    snapshots/snapshot_store.cpp
  LINK stretto_launch)
