// A team is the group of thread blocks that process one RoI: a single block, or several for a large RoI.
#pragma once

#include "warp.cuh"

namespace kcpnet::cuda {

struct LaunchConfig {
  int block_count, threads_per_block;
  bool is_cooperative;  // Whether the blocks synchronize with each other, which requires them to be co-resident.
};

// The CUDA shim of the tests has its own definition, since it runs several blocks in one address space.
#ifdef __CUDACC__
// Returns the block's instance of T in shared memory.
template <class T>
__device__ inline T& get_shared_memory() {
  __shared__ T value;
  return value;
}
#endif

struct Team {
  int block_count;
  int block_rank;             // The index of this block within the team.
  uint32_t* barrier_counter;  // Initially zero. It may be null if block_count is 1.

  __device__ int thread_rank() const { return block_rank * get_block_size() + static_cast<int>(threadIdx.x); }
  __device__ int thread_count() const { return block_count * get_block_size(); }
};

// Reads a value that other threads may concurrently update with atomics.
__device__ inline uint32_t atomic_load(uint32_t* address) {
#ifdef __CUDACC__
  return *static_cast<volatile uint32_t*>(address);
#else
  return atomicOr(address, 0u);
#endif
}

__device__ inline void atomic_add(int64_t* address, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value));
}

// A barrier for all threads of a team. Its blocks must be co-resident, which a cooperative launch guarantees.
__device__ inline void sync_team(const Team& team) {
  __syncthreads();
  if (team.block_count == 1) return;
  if (threadIdx.x == 0) {
    // The increments sum to kPhaseBit, so the last arrival flips that bit and leaves the other bits at zero.
    constexpr uint32_t kPhaseBit = 1u << 31;
    __threadfence();
    const uint32_t previous =
        atomicAdd(team.barrier_counter, team.block_rank == 0 ? kPhaseBit - (team.block_count - 1) : 1u);
    while (!((atomic_load(team.barrier_counter) ^ previous) & kPhaseBit)) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
}

// A strided loop over a 2D grid: calls visit(column, row) for the raster indices start, start + stride, and so on.
template <class Visitor>
__device__ inline void for_each_strided(int column_count, int row_count, int start, int stride, Visitor visit) {
  if (start >= column_count * row_count) return;
  // Unsigned division is faster than signed division.
  const int row_step = stride / static_cast<unsigned>(column_count), column_step = stride - row_step * column_count;
  const int start_row = start / static_cast<unsigned>(column_count);
  KCP_NO_UNROLL
  for (int column = start - start_row * column_count, row = start_row; row < row_count; row += row_step) {
    visit(column, row);
    column += column_step;
    if (column >= column_count) {
      column -= column_count;
      ++row;
    }
  }
}

}  // namespace kcpnet::cuda
