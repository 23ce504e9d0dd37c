// Accumulates the histograms of a RoI, in one pass over its context and one pass over its target.
#pragma once

#include "../features/glcm.h"
#include "../features/hog.h"
#include "team.cuh"

namespace kcpnet::cuda {

// The bin and magnitude of a gradient come from a lookup table. The frequent small gradients stay in the cache.
constexpr int kGradientTableSize = kGrayLevels * kGrayLevels;
constexpr int kBinShift = 24;  // A magnitude needs 22 bits.

// Returns the packed first-quadrant bin and magnitude for `index` = |gy|·kGrayLevels + |gx|.
__device__ inline uint32_t compute_gradient_table_entry(int index) {
  const int gx = index % kGrayLevels, gy = index / kGrayLevels;
  return compute_gradient_bin(gx, gy) << kBinShift | compute_gradient_magnitude(gx, gy);
}

// PixelSums::histograms holds one GLCM per direction, followed by two gray level histograms.
constexpr int kTargetHistogram = kGlcmDirections;
constexpr int kContextHistogram = kGlcmDirections + 1;
constexpr int kHistogramCount = kGlcmDirections + 2;
static_assert(kGlcmCells == kGrayLevels);

// All sums are integers, so the results do not depend on the order of the atomics.
struct alignas(16) PixelSums {
  uint32_t histograms[kHistogramCount][kGrayLevels];
  HogSums hog;
};

// Each lane has private HOG bins, because on open water all atomics of a warp would contend for the same bin.
struct BlockSums : PixelSums {
  uint32_t lane_hog[kHogRegions * kHogBins][kWarpSize];
};

// A thread processes this many pixels of a column at once, so that the latencies of their loads overlap.
constexpr int kStripHeight = 4;

// A vertical strip of pixels from (x, y), and their neighbors. Pixels outside the crop are not read, and are zero.
struct Strip {
  int x, y;
  int remaining_rows;  // From y to the bottom of the crop.
  bool has_above, has_left, has_right;
  int above, left[kStripHeight + 1], center[kStripHeight + 1], right[kStripHeight + 1];

  __device__ Strip(const Image& image, const Rect& crop, int x, int y)
      : x(x),
        y(y),
        remaining_rows(crop.y1 - y),
        has_above(y > crop.y0),
        has_left(x > crop.x0),
        has_right(x + 1 < crop.x1) {
    const uint8_t* pixel = image.at(x, y);
    above = has_above ? pixel[-image.stride] : 0;
#pragma unroll
    for (int i = 0; i <= kStripHeight; ++i, pixel += image.stride) {
      left[i] = i < remaining_rows && has_left ? pixel[-1] : 0;
      center[i] = i < remaining_rows ? pixel[0] : 0;
      right[i] = i < remaining_rows && has_right ? pixel[1] : 0;
    }
  }

  // Return the central differences at pixel `i`, or zero if a neighbor is outside the crop.
  __device__ int gx(int i) const { return has_left && has_right ? right[i] - left[i] : 0; }
  __device__ int gy(int i) const {
    return (i > 0 || has_above) && i + 1 < remaining_rows ? center[i + 1] - (i > 0 ? center[i - 1] : above) : 0;
  }
};

// Calls visit(strip) once for each strip of `crop`, distributed over the threads of `team`.
template <class Visitor>
__device__ inline void for_each_strip(const Team& team, const Image& image, const Rect& crop, Visitor visit) {
  for_each_strided(
      crop.width(), ceil_div(crop.height(), kStripHeight), team.thread_rank(), team.thread_count(),
      [&](int column, int row) { visit(Strip(image, crop, crop.x0 + column, crop.y0 + row * kStripHeight)); });
}

// Adds the strip's pixels to a (kGrayLevels,) histogram.
__device__ inline void count_gray_levels(const Strip& strip, uint32_t* histogram) {
#pragma unroll
  for (int i = 0; i < kStripHeight; ++i) {
    if (i < strip.remaining_rows) atomicAdd(histogram + strip.center[i], 1u);
  }
}

// Adds the pixel pairs that start in the strip to the GLCM of each direction.
__device__ inline void count_pairs(const Strip& strip, PixelSums& sums) {
#pragma unroll
  for (int i = 0; i < kStripHeight; ++i) {
#pragma unroll
    for (int direction = 0; direction < kGlcmDirections; ++direction) {
      const int dx = get_direction_dx(direction), j = i + get_direction_dy(direction);
      if (j >= strip.remaining_rows || (dx < 0 && !strip.has_left) || (dx > 0 && !strip.has_right)) continue;
      const int second = dx < 0 ? strip.left[j] : dx > 0 ? strip.right[j] : strip.center[j];
      const int cell = (strip.center[i] >> kGlcmShift) * kGlcmLevels + (second >> kGlcmShift);
      atomicAdd(&sums.histograms[direction][cell], 1u);
    }
  }
}

// Adds the strip's gradients to the lane's HOG bins. get_region(y) returns the HOG region of the pixel in row y.
template <class RegionGetter>
__device__ inline void accumulate_gradients(const Strip& strip, const uint32_t* gradient_table, RegionGetter get_region,
                                            BlockSums& sums) {
  uint32_t entries[kStripHeight];
#pragma unroll
  for (int i = 0; i < kStripHeight; ++i) entries[i] = gradient_table[abs(strip.gy(i)) * kGrayLevels + abs(strip.gx(i))];
#pragma unroll
  for (int i = 0; i < kStripHeight; ++i) {
    const int region = get_region(strip.y + i);
    const int bin = reflect_bin(static_cast<int>(entries[i] >> kBinShift), strip.gx(i), strip.gy(i));
    const uint32_t magnitude = entries[i] % (1u << kBinShift);
    const bool has_overflowed =
        atomicAdd(&sums.lane_hog[region * kHogBins + bin][get_lane_index()], magnitude) > ~magnitude;
    if (has_overflowed) atomic_add(&sums.hog[region][bin], int64_t{1} << 32);
  }
}

// All threads of a block must call the functions below. Each block of a team has its own BlockSums.
constexpr int kMinThreadsPerBlock = kHogRegions * kHogBins;  // One thread per HOG bin.

__device__ inline void clear_sums(PixelSums& sums) {
  const int thread_index = static_cast<int>(threadIdx.x);
  for (int level = thread_index; level < kGrayLevels; level += get_block_size()) {
    for (auto& histogram : sums.histograms) histogram[level] = 0;
  }
  if (thread_index < kHogRegions * kHogBins) sums.hog[thread_index / kHogBins][thread_index % kHogBins] = 0;
}

__device__ inline void clear_sums(BlockSums& sums) {
  clear_sums(static_cast<PixelSums&>(sums));
  KCP_NO_UNROLL
  for (int bin = get_warp_index(); bin < kHogRegions * kHogBins; bin += get_warp_count()) {
    sums.lane_hog[bin][get_lane_index()] = 0;
  }
}

// Adds this block's strips of the context and of the target to the sums that `family_mask` needs.
__device__ inline void accumulate_strips(const Team team, const Roi roi, unsigned family_mask,
                                         const uint32_t* gradient_table, BlockSums& sums) {
  const Rect last_cell = get_hog_cell(roi.context, 3);
  for_each_strip(team, roi.image, roi.context, [&](const Strip& strip) {
    const auto get_region = [&](int y) {
      if (strip.x >= last_cell.x1 || y >= last_cell.y1) return kRemainderRegion;
      return 2 * (y >= last_cell.y0) + (strip.x >= last_cell.x0);
    };
    if (family_mask & kHog && has_context_hog(roi.context)) {
      accumulate_gradients(strip, gradient_table, get_region, sums);
    }
    if (family_mask & kContrast) count_gray_levels(strip, sums.histograms[kContextHistogram]);
  });
  for_each_strip(team, roi.image, roi.target, [&](const Strip& strip) {
    const auto get_region = [](int) { return kTargetRegion; };
    if (family_mask & kHog && has_target_hog(roi.target)) accumulate_gradients(strip, gradient_table, get_region, sums);
    if (family_mask & (kGeometry | kContrast)) count_gray_levels(strip, sums.histograms[kTargetHistogram]);
    if (family_mask & kGlcm) count_pairs(strip, sums);
  });
}

// Adds the private bins of all lanes to sums.hog.
__device__ inline void reduce_lane_hog(BlockSums& sums) {
  const int thread_index = static_cast<int>(threadIdx.x);
  const int region = thread_index / kHogBins, bin = thread_index % kHogBins;
  if (region >= kHogRegions) return;
  int64_t sum = 0;
  // The XOR makes each lane read from a different shared memory bank.
#pragma unroll 8
  for (int i = 0; i < kWarpSize; ++i) sum += sums.lane_hog[thread_index][i ^ get_lane_index()];
  sums.hog[region][bin] += sum;
}

// Computes this block's partial sums over the RoI. `sums` must have been cleared.
__device__ inline void compute_block_sums(const Team& team, const Roi& roi, unsigned family_mask,
                                          const uint32_t* gradient_table, BlockSums& sums) {
  accumulate_strips(team, roi, family_mask, gradient_table, sums);
  __syncthreads();
  reduce_lane_hog(sums);
}

// Atomically adds a block's partial sums to the sums of its team.
__device__ inline void add_to_team_sums(const PixelSums& block_sums, PixelSums& team_sums) {
  const int thread_index = static_cast<int>(threadIdx.x);
  const int region = thread_index / kHogBins, bin = thread_index % kHogBins;
  for (int level = thread_index; level < kGrayLevels; level += get_block_size()) {
    for (int i = 0; i < kHistogramCount; ++i) {
      if (block_sums.histograms[i][level]) atomicAdd(&team_sums.histograms[i][level], block_sums.histograms[i][level]);
    }
  }
  if (region < kHogRegions) atomic_add(&team_sums.hog[region][bin], block_sums.hog[region][bin]);
}

}  // namespace kcpnet::cuda
