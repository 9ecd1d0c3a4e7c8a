// Clusters whose ranks each have a GPU of the double, in tests/gpu/double.
#pragma once

#include "tests/transports/cluster.hpp"

namespace stretto::detail {

/// Gives this process's GPUs a folder to meet in, which goes when the process ends.
void prepare_gpu_double();

ClusterOptions with_gpus();
/// The same, but calls take host memory, which is copied to the GPU and back around each.
ClusterOptions through_gpus();

/// The values are there only after the buffer's event.
Buffer upload(Device& device, Stream stream, const Buffer& host);
/// Into `host`, once it is there. Call it from a coroutine.
Future<Buffer> download(Device& device, Stream stream, Buffer buffer, Buffer host);

}  // namespace stretto::detail
