stretto_tests(runtime
  SOURCES
    asio_loop_test.cpp future_test.cpp mailbox_test.cpp messages_test.cpp supervision_test.cpp
    arena_test.cpp wire_test.cpp
  LINK stretto_transports)
