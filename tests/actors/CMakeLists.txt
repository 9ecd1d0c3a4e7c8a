stretto_tests(actors
  SOURCES
    diagnosis_test.cpp external_job_test.cpp external_rank_test.cpp
    hosts_test.cpp job_state_test.cpp job_test.cpp printer_test.cpp scale_test.cpp simulated_job.cpp
    star_test.cpp
  LINK stretto_actors)

# The rank program of tests/cli/test_run*.py.
stretto_executable(test_rank tests SOURCES test_rank.cpp LINK stretto_actors)
add_dependencies(programs test_rank)

# That of the tests of recovery.
stretto_executable(counting_rank tests SOURCES counting_rank.cpp tally.cpp LINK stretto_actors)
add_dependencies(programs counting_rank)

target_sources(actors_tests PRIVATE
  chaos_run.cpp chaos_test.cpp played_host.cpp played_network.cpp played_rank.cpp
  restart_test.cpp snapshots_test.cpp tally.cpp
  ../transports/cluster.cpp)

# Preloaded on a host by tests/cluster/test_doctor.py. Under this name it stands in for NCCL too.
add_library(other_builds SHARED other_builds.cpp)
set_target_properties(other_builds PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/other_builds)
add_dependencies(programs other_builds)
