stretto_library(strategies_plain
  SOURCES
    dealing/rounds.cpp dealing/verdict.cpp
    mesh/partition.cpp
    pipeline/schedules.cpp pipeline/timetable.cpp
    sharding/residency.cpp
  LINK stretto_runtime)

stretto_library(strategies TORCH
  SOURCES
    activation_checkpointing/random.cpp activation_checkpointing/recompute.cpp
    autograd/autograd_hooks.cpp autograd/sync_batch_norm.cpp
    dealing/audit.cpp
    dealing/dealer.cpp
    engine/engine.cpp engine/state.cpp engine/watched_tensors.cpp
    mesh/data_groups.cpp
    model/module_scan.cpp model/parameter_table.cpp
    optim/optimizer_step.cpp optim/optimizers.cpp optim/owners.cpp optim/torch_updater.cpp
    optim/exact_sum.cpp optim/trial.cpp
    ordering/backward_order.cpp ordering/ops.cpp ordering/sharded_model.cpp ordering/uneven_join.cpp
    pipeline/block_sequence.cpp pipeline/p2p_channel.cpp pipeline/pipeline.cpp
    pipeline/stage_actor.cpp
    sharding/auto_sharding.cpp sharding/connect.cpp sharding/engine_context.cpp
    sharding/direct_reductions.cpp sharding/exchange.cpp sharding/strategy_exchange.cpp
    sharding/gather_cache.cpp sharding/gradients.cpp sharding/narrow_wire.cpp
    sharding/parameter_index.cpp
    sharding/replicated_parameters.cpp sharding/settled_gradients.cpp sharding/shard_server.cpp
    sharding/sharding_actor.cpp sharding/weights.cpp
    tensor_parallel/chunked_loss.cpp tensor_parallel/layers.cpp tensor_parallel/outputs.cpp
    tensor_parallel/product.cpp tensor_parallel/sequence_check.cpp tensor_parallel/transfers.cpp
  LINK stretto_strategies_plain stretto_tensors)
