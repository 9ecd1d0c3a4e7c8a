stretto_library(runtime
  SOURCES
    loop/asio_loop.cpp loop/descriptor.cpp loop/embedder.cpp loop/future.cpp
    loop/inline_progress.cpp loop/scope.cpp
    mailbox/actor.cpp mailbox/actor_cell.cpp mailbox/outbox.cpp mailbox/registry.cpp
    mailbox/router.cpp mailbox/system.cpp
    memory/arena.cpp memory/buffer.cpp memory/host_device.cpp
    support/error.cpp support/hash.cpp support/json_text.cpp support/portable.cpp
    support/text.cpp support/timeline.cpp support/wire.cpp
  LINK Boost::headers nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(stretto_runtime PRIVATE stretto_xxhash)
