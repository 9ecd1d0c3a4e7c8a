# No LibTorch, so that `stretto` itself can use it.
stretto_library(plans
  SOURCES plans/partition.cpp plans/schedules.cpp plans/timetable.cpp
  LINK stretto_runtime)

stretto_library(strategies TORCH
  SOURCES
    backward_script.cpp block_sequence.cpp catalogue.cpp connect.cpp context.cpp copies.cpp
    decoys.cpp engine.cpp gather_cache.cpp gradients.cpp layout.cpp lockstep.cpp optimizers.cpp
    parameter_table.cpp passes.cpp random.cpp recompute.cpp saved_tensors.cpp sharded_model.cpp
    sharding_actor.cpp state.cpp stepper.cpp supplied_state.cpp survey.cpp sync_batch_norm.cpp
    torch_updater.cpp weights.cpp
    pipeline/courier.cpp pipeline/pipeline.cpp pipeline/stage_actor.cpp
    tensor/chunked_loss.cpp tensor/layers.cpp tensor/outputs.cpp tensor/product.cpp
    tensor/sequence_check.cpp tensor/transfers.cpp
  LINK stretto_plans stretto_tensors)
