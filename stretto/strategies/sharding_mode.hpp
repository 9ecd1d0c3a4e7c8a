// Apart from the engine, so that code without LibTorch can name a mode.
#pragma once

namespace stretto {

/// What is cut among the ranks: nothing; optimizer state; gradients too; parameters too.
enum class Sharding { ddp, zero1, zero2, fsdp };

}  // namespace stretto
