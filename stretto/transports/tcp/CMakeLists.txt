stretto_library(tcp
  SOURCES connection.cpp descriptor.cpp find_hub.cpp handshake.cpp interfaces.cpp socket.cpp star.cpp
  LINK stretto_runtime)
target_link_libraries(stretto_tcp PRIVATE stretto_sodium)
