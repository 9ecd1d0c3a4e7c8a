// Open MPI's collectives on floats. Start it with mpirun.
#include <mpi.h>

#include "timing.hpp"

int main() {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (const bench::Size size : {bench::tiny, bench::large, bench::huge}) {
    const int count = static_cast<int>(size.bytes / sizeof(float));
    const int part = count / ranks;
    std::vector<float> whole(count);
    std::vector<float> shard(part);
    bench::time_calls(rank, "all-reduce", size, [&] {
      MPI_Allreduce(MPI_IN_PLACE, whole.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
    if (size.bytes == bench::tiny.bytes) continue;
    bench::time_calls(rank, "all-gather", size, [&] {
      MPI_Allgather(shard.data(), part, MPI_FLOAT, whole.data(), part, MPI_FLOAT, MPI_COMM_WORLD);
    });
    bench::time_calls(rank, "reduce-scatter", size, [&] {
      MPI_Reduce_scatter_block(whole.data(), shard.data(), part, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
  }
  MPI_Finalize();
}
