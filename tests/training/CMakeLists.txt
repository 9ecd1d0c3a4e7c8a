stretto_tests(training TORCH
  SOURCES gpt2_test.cpp model_source_test.cpp run_test.cpp safetensors_test.cpp samples_test.cpp
  LINK stretto_training)
