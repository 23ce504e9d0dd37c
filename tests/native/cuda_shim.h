// Emulates the subset of CUDA that the kernels use, so that their source runs on the host.
//
// Each CUDA thread is a fiber, which ThreadSanitizer treats as a separate thread. As on a GPU, only barriers and fences
// order memory accesses: shuffles, votes and atomics do not. Fibers run in a seeded random order, and may be preempted
// at any atomic. The blocks of a cooperative launch run concurrently, and all other blocks run sequentially.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() (shim::is_barrier_skipped(__FILE__, __LINE__) ? void() : shim::sync_block())
#define __syncwarp() (shim::is_barrier_skipped(__FILE__, __LINE__) ? void() : shim::sync_warp())
#define __threadfence() (shim::is_barrier_skipped(__FILE__, __LINE__) ? void() : shim::fence_memory())

struct ShimIndex {
  unsigned x;
};
extern ShimIndex threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int kMaxResidentBlocks = 4;

// Runs `kernel` once for each thread of the grid, and returns when all have finished.
void launch_kernel(int block_count, int threads_per_block, bool is_cooperative, const std::function<void()>& kernel);

// Returns the index of the running block among the resident blocks.
int get_resident_block_index();

// Returns whether the environment variable SKIP_BARRIER equals "<base name of file>:<line>". The mutation tests use it
// to show that the removal of any barrier is detected.
bool is_barrier_skipped(const char* file, int line);

void sync_block();
void sync_warp();
void fence_memory();

// Suspends the calling thread until all other warps have been scheduled.
void yield_to_other_warps();

// Waits for all lanes of the warp, and returns their (32,) values. `mask` must select all lanes.
const uint64_t* gather_lanes(unsigned mask, uint64_t value);

// Switches to another fiber with a probability of 1/8.
void preempt_randomly();

template <class T>
T read_lane(unsigned mask, T value, unsigned lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = gather_lanes(mask, bits)[lane];
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Replaces *address with update(*address), and returns the previous value.
template <class T, class Update>
T update_atomically(T* address, Update update) {
  preempt_randomly();
  const T previous = __atomic_load_n(address, __ATOMIC_RELAXED);
  __atomic_store_n(address, update(previous), __ATOMIC_RELAXED);
  return previous;
}

}  // namespace shim

// The array is indexed in reverse, so that the memory of a single block ends at an AddressSanitizer redzone.
template <class T>
T& get_shared_memory() {
  static T values[shim::kMaxResidentBlocks];
  return values[shim::kMaxResidentBlocks - 1 - shim::get_resident_block_index()];
}

inline void __nanosleep(unsigned) { shim::yield_to_other_warps(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return shim::read_lane(mask, value, (threadIdx.x % 32) ^ lane_mask);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return shim::read_lane(mask, value, lane >= delta ? lane - delta : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  const uint64_t* predicates = shim::gather_lanes(mask, predicate);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(predicates[lane]) << lane;
  return bits;
}

template <class T>
T atomicAdd(T* address, T value) {
  return shim::update_atomically(address, [=](T previous) { return previous + value; });
}

template <class T>
T atomicOr(T* address, T value) {
  return shim::update_atomically(address, [=](T previous) { return previous | value; });
}

template <class T>
T atomicMin(T* address, T value) {
  return shim::update_atomically(address, [=](T previous) { return value < previous ? value : previous; });
}

template <class T>
T atomicMax(T* address, T value) {
  return shim::update_atomically(address, [=](T previous) { return previous < value ? value : previous; });
}

inline int __clz(int value) { return value ? __builtin_clz(value) : 32; }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
