// All of Stretto's public API.
#pragma once

#include "stretto/runtime/actor.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/published.hpp"
#include "stretto/strategies/sync_batch_norm.hpp"
#include "stretto/strategies/tensor/layers.hpp"
#include "stretto/strategies/unit.hpp"
#include "stretto/tensors/metrics.hpp"
#include "stretto/tensors/world.hpp"
#include "stretto/training/checkpoints/checkpointer.hpp"
#include "stretto/training/data/loader.hpp"
#include "stretto/training/data/sampler.hpp"
#include "stretto/training/data/token_batches.hpp"
#include "stretto/training/watching/summary_writer.hpp"
#include "stretto/training/watching/trace.hpp"
