// Warp-level reductions and scans. All lanes of a warp must call them together.
#pragma once

#include "../features/common.h"

namespace kcpnet::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

__device__ inline int get_lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int get_warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ inline int get_block_size() { return static_cast<int>(blockDim.x); }
__device__ inline int get_warp_count() { return static_cast<int>(blockDim.x / kWarpSize); }

// Returns the sum of `value` over the warp to every lane.
__device__ inline uint32_t warp_reduce_sum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kFullMask, value);
#else
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kFullMask, value, offset);
  return value;
#endif
}

// The 64-bit overload reduces 27 bits at a time, so that a sum of 32 lanes cannot overflow 32 bits.
__device__ inline int64_t warp_reduce_sum(int64_t value) {
  uint64_t sum = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += 27) {
    sum += uint64_t{warp_reduce_sum(static_cast<uint32_t>(static_cast<uint64_t>(value) >> shift) % (1u << 27))}
           << shift;
  }
  return static_cast<int64_t>(sum);
}

// Returns the maximum of `value` over the warp to every lane.
__device__ inline uint32_t warp_reduce_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullMask, value);
#else
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2)
    value = max(value, __shfl_xor_sync(kFullMask, value, offset));
  return value;
#endif
}

__device__ inline uint64_t warp_reduce_max(uint64_t value) {
  const uint32_t high = warp_reduce_max(static_cast<uint32_t>(value >> 32));
  return uint64_t{high} << 32 | warp_reduce_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0u);
}

// Returns the sum of `value` over the lanes with a lower index.
template <class T>
__device__ inline T warp_exclusive_sum(T value) {
  T sum = value;
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    const T previous = __shfl_up_sync(kFullMask, sum, offset);
    if (get_lane_index() >= offset) sum += previous;
  }
  return sum - value;
}

}  // namespace kcpnet::cuda
