stretto_library(runtime
  SOURCES
    actor.cpp arena.cpp asio_loop.cpp attendance.cpp buffer.cpp cell.cpp embedder.cpp error.cpp
    future.cpp hash.cpp host_device.cpp outbox.cpp registry.cpp router.cpp scope.cpp short_turns.cpp
    system.cpp text.cpp timeline.cpp wire.cpp
  LINK Boost::headers Threads::Threads)
target_link_libraries(stretto_runtime PRIVATE stretto_xxhash)
