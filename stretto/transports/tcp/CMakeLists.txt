stretto_library(tcp
  SOURCES
    connection.cpp descriptor.cpp find_hub.cpp handshake.cpp interfaces.cpp socket.cpp star.cpp
    tls.cpp
  LINK stretto_runtime stretto_secret)
target_link_libraries(stretto_tcp PRIVATE OpenSSL::SSL)
