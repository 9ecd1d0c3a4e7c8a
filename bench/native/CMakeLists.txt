# Stretto's side of the contests in messaging. bench/messaging.py compiles the peers beside it, where
# their libraries are installed.
stretto_executable(bench_collectives bench TORCH SOURCES stretto_collectives.cpp LINK stretto_tensors)
stretto_executable(bench_actors bench SOURCES stretto_actors.cpp LINK stretto_actors)
add_custom_target(benchmarks DEPENDS bench_actors bench_collectives)
