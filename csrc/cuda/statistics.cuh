// The GLCM properties, the contrast and Otsu's threshold, from a RoI's histograms. All lanes of one warp call each
// function.
#pragma once

#include "../features/contrast.h"
#include "../features/geometry.h"
#include "pixel_sums.cuh"

namespace kcpnet::cuda {

constexpr int kLevelsPerLane = kGrayLevels / kWarpSize;

// Writes the properties of the (kGlcmCells,) `glcm` of `direction` to the RoI's (kFeatureCount,) `features`.
__device__ inline void compute_glcm(const uint32_t* glcm, int direction, float* features) {
  GlcmSums sums{};
  KCP_NO_UNROLL
  for (int cell = get_lane_index(); cell < kGlcmCells; cell += kWarpSize) {
    const int count = static_cast<int>(glcm[cell]);
    if (count == 0) continue;
#pragma unroll
    for (int term = 0; term < kGlcmTermCount; ++term) {
      sums.terms[term] += int64_t{count} * compute_glcm_term(term, cell / kGlcmLevels, cell % kGlcmLevels);
    }
    sums.squared_counts += int64_t{count} * count;
  }
#pragma unroll
  for (int term = 0; term < kGlcmTermCount; ++term) sums.terms[term] = warp_reduce_sum(sums.terms[term]);
  sums.squared_counts = warp_reduce_sum(sums.squared_counts);
  if (get_lane_index() == 0) write_glcm(sums, direction, features);
}

// The number of pixels in a range of histogram bins, and the sum of their gray levels.
struct Moments {
  int count;
  int64_t sum;
};

// The consecutive bins of a gray level histogram that one lane processes.
struct HistogramSlice {
  int counts[kLevelsPerLane];

  __device__ explicit HistogramSlice(const uint32_t* histogram) {
    for (int i = 0; i < kLevelsPerLane; ++i) counts[i] = static_cast<int>(histogram[get_gray_level(i)]);
  }

  __device__ static int get_gray_level(int i) { return get_lane_index() * kLevelsPerLane + i; }

  __device__ Moments compute_moments() const {
    Moments moments{};
    for (int i = 0; i < kLevelsPerLane; ++i) {
      moments.count += counts[i];
      moments.sum += int64_t{counts[i]} * get_gray_level(i);
    }
    return moments;
  }
};

// Returns the intensity sums of a region to every lane. The areas are in pixels.
__device__ inline IntensitySums sum_intensities(const HistogramSlice& slice, int context_area, int region_area) {
  const Moments moments = slice.compute_moments();
  const int suffix_count = region_area - warp_exclusive_sum(moments.count);  // In this slice and all higher ones.
  IntensitySums sums{warp_reduce_sum(moments.sum), {}};
#pragma unroll
  for (int scale = 0; scale < kContrastScales; ++scale) {
    const int top_k = compute_top_k(scale, context_area, region_area);
    int64_t sum = 0;
    for (int i = 0, brighter_count = suffix_count; i < kLevelsPerLane; ++i) {
      brighter_count -= slice.counts[i];
      sum += int64_t{slice.get_gray_level(i)} * count_in_top_k(top_k, brighter_count, slice.counts[i]);
    }
    sums.top_k[scale] = warp_reduce_sum(sum);
  }
  return sums;
}

// Writes the contrast at every scale to the RoI's (kFeatureCount,) `features`, unless the ring is empty.
__device__ inline void compute_contrast(const Roi& roi, const PixelSums& sums, float* features) {
  const int context_area = roi.context.area(), ring_area = context_area - roi.target.area();
  if (ring_area == 0) return;
  const HistogramSlice target(sums.histograms[kTargetHistogram]);
  HistogramSlice ring(sums.histograms[kContextHistogram]);
  for (int i = 0; i < kLevelsPerLane; ++i) ring.counts[i] -= target.counts[i];
  const IntensitySums target_sums = sum_intensities(target, context_area, roi.target.area());
  const IntensitySums ring_sums = sum_intensities(ring, context_area, ring_area);
  if (get_lane_index() < kContrastScales) write_contrast(roi, target_sums, ring_sums, get_lane_index(), features);
}

// Returns the lowest threshold with the maximum score to every lane, or −1 if the (kGrayLevels,) `histogram` has only
// one nonzero bin.
__device__ inline int compute_otsu_threshold(const uint32_t* histogram, int pixel_count) {
  const Moments moments = HistogramSlice(histogram).compute_moments();
  const int64_t sum = warp_reduce_sum(moments.sum);
  Moments background{warp_exclusive_sum(moments.count), warp_exclusive_sum(moments.sum)};
  double max_score = 0;
  int threshold = -1;
  KCP_NO_UNROLL
  for (int value = get_lane_index() * kLevelsPerLane; value < (get_lane_index() + 1) * kLevelsPerLane; ++value) {
    background.count += static_cast<int>(histogram[value]);
    background.sum += int64_t{histogram[value]} * value;
    if (histogram[value] == 0 || background.count == pixel_count) continue;
    const double score = compute_otsu_score(pixel_count, sum, background.count, background.sum);
    if (score > max_score) {
      max_score = score;
      threshold = value;
    }
  }
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) {
    const double score = __shfl_xor_sync(kFullMask, max_score, offset);
    const int value = __shfl_xor_sync(kFullMask, threshold, offset);
    if (score > max_score || (score == max_score && value < threshold)) {
      max_score = score;
      threshold = value;
    }
  }
  return threshold;
}

}  // namespace kcpnet::cuda
