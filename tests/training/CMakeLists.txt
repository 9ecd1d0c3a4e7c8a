stretto_tests(training TORCH
  SOURCES
    architectures_test.cpp layouts_test.cpp llama_config_test.cpp
    checkpoint_format_test.cpp checkpointer_test.cpp initial_weights_test.cpp
    loader_test.cpp model_source_test.cpp run_test.cpp safetensors_test.cpp
    sampler_test.cpp samples_test.cpp token_batches_test.cpp
    watching_test.cpp
  LINK stretto_apps stretto_test_models)

# What test_sampler_order.py compares with PyTorch.
stretto_executable(print_batches tests TORCH SOURCES print_batches.cpp LINK stretto_training)
add_dependencies(training_tests stretto print_batches)
