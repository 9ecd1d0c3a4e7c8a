stretto_library(strategies TORCH
  SOURCES
    backward_script.cpp block_sequence.cpp engine.cpp gather_cache.cpp gradients.cpp layout.cpp lockstep.cpp
    optimizers.cpp parameter_table.cpp passes.cpp random.cpp recompute.cpp sharded_model.cpp
    sharding_actor.cpp stepper.cpp survey.cpp sync_batch_norm.cpp updater.cpp weights.cpp
  LINK stretto_tensors)
