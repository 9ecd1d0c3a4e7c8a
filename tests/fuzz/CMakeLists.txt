stretto_library(fuzz_targets SOURCES frames.cpp main.cpp targets.cpp
  LINK stretto_training_plain)
stretto_tests(fuzz SOURCES seeds_test.cpp LINK stretto_fuzz_targets)

if(STRETTO_SANITIZERS MATCHES fuzzer)
  stretto_executable(fuzzer tests SOURCES main.cpp LINK stretto_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
