// Regional intensity level (RIL) contrast between a target and its ring.
#pragma once

#include "common.h"

namespace kcpnet {

constexpr int kContrastScales = 3;

// Returns how many of a region's brightest pixels are averaged at `scale`. The count increases with `scale`.
// The areas are in pixels.
KCP_HOST_DEVICE int compute_top_k(int scale, int context_area, int region_area) {
  const int64_t k = scale == 0 ? 6 : scale == 1 ? 10 : 16;
  return min(static_cast<int>((k * context_area + 1599) / 1600), region_area);
}

// Returns how many of a histogram bin's `bin_count` pixels are among the `top_k` brightest, given that the higher bins
// hold `brighter_count` pixels.
KCP_HOST_DEVICE int count_in_top_k(int top_k, int brighter_count, int bin_count) {
  return clamp(top_k - brighter_count, 0, bin_count);
}

// Sums of the gray levels of a region.
struct IntensitySums {
  int64_t total;
  int64_t top_k[kContrastScales];  // Over the compute_top_k() brightest pixels.
};

// Returns a region's RIL: the mean of its brightest pixels minus the mean of all its pixels.
KCP_HOST_DEVICE double compute_intensity_level(const IntensitySums& sums, int scale, int context_area,
                                               int region_area) {
  // A dynamic index would move the sums from GPU registers to local memory.
  const int64_t top_k_sum = scale == 0 ? sums.top_k[0] : scale == 1 ? sums.top_k[1] : sums.top_k[2];
  return static_cast<double>(top_k_sum) / compute_top_k(scale, context_area, region_area) -
         static_cast<double>(sums.total) / region_area;
}

// Writes the contrast at `scale` to the RoI's (kFeatureCount,) `features`. The ring must not be empty.
KCP_HOST_DEVICE void write_contrast(const Roi& roi, const IntensitySums& target_sums, const IntensitySums& ring_sums,
                                    int scale, float* features) {
  const int context_area = roi.context.area(), target_area = roi.target.area();
  const double target_level = compute_intensity_level(target_sums, scale, context_area, target_area);
  const double ring_level = compute_intensity_level(ring_sums, scale, context_area, context_area - target_area);
  features[kContrastOffset + scale] =
      static_cast<float>(0.002 * min(target_level * target_level / (ring_level + 1e-6), 65025.0));
}

}  // namespace kcpnet
