stretto_library(training_plain
  SOURCES
    checkpoints/loss_trend.cpp checkpoints/stop_signals.cpp checkpoints/timing.cpp
    checkpoints/format/contents.cpp checkpoints/format/folder.cpp checkpoints/format/manifest.cpp
    checkpoints/format/rescue.cpp checkpoints/format/shard.cpp
    checkpoints/format/stored_checkpoint.cpp
    data/data_files.cpp data/jsonl.cpp data/pinned_file.cpp data/samples.cpp data/tokens.cpp
    formats/files.cpp formats/json.cpp formats/llm_c.cpp formats/npy.cpp formats/protobuf.cpp
    formats/safetensors.cpp formats/tfevents.cpp
    metrics/event_folder.cpp metrics/trace_file.cpp
  LINK stretto_actors stretto_strategies_plain)

stretto_library(training TORCH
  SOURCES
    checkpoints/background_save.cpp checkpoints/checkpointer.cpp checkpoints/subset_peers.cpp
    checkpoints/stores/disk_store.cpp checkpoints/stores/loading.cpp
    checkpoints/stores/memory_store.cpp checkpoints/stores/saved_state.cpp
    checkpoints/stores/staged_shard.cpp checkpoints/stores/stores.cpp
    data/batches.cpp data/epoch_order.cpp data/prefetcher.cpp data/sample_order.cpp data/sampler.cpp
    data/token_batches.cpp
    formats/dtypes.cpp
    metrics/summary_writer.cpp metrics/trace.cpp
    publishing/publisher.cpp publishing/subscriber.cpp publishing/version_server.cpp
  LINK stretto_strategies stretto_training_plain)
