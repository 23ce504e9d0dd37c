// Histograms of oriented gradients (HOG). Magnitudes are fixed-point, so their sums are exact in any order.
#pragma once

#include "common.h"

namespace kcpnet {

constexpr int kHogBins = 9;  // 20° each.
constexpr int kHorizontalBin = 0;
constexpr int kVerticalBin = 4;
constexpr int kMagnitudeScale = 8192;       // The fixed-point scale of a gradient magnitude.
constexpr int kMaxMagnitudesPerSum = 1024;  // This many magnitudes cannot overflow a 32-bit sum.
// tan(10°) to tan(40°) in 16-bit fixed point. For every 8-bit a, (a·tan) >> 16 is the floor of the exact product.
constexpr int kTan10 = 11556;
constexpr int kTan20 = 23853;
constexpr int kTan30 = 37837;
constexpr int kTan40 = 54991;

// Returns the fixed-point magnitude of a gradient whose components are in [−255, 255].
KCP_HOST_DEVICE uint32_t compute_gradient_magnitude(int gx, int gy) {
  const float magnitude = sqrtf(static_cast<float>(gx * gx + gy * gy));
  return static_cast<int32_t>(magnitude * kMagnitudeScale + 0.5f);
}

// Returns the orientation bin of (gx, gy), given `first_quadrant_bin`, the bin of (|gx|, |gy|).
KCP_HOST_DEVICE int reflect_bin(int first_quadrant_bin, int gx, int gy) {
  return gx * gy < 0 ? kHogBins - 1 - first_quadrant_bin : first_quadrant_bin;
}

// Returns the orientation bin of a gradient whose components are in [−255, 255].
KCP_HOST_DEVICE int compute_gradient_bin(int gx, int gy) {
  const int x = abs_diff(gx, 0), y = abs_diff(gy, 0);
  const int first_quadrant_bin =
      (y > (x * kTan20 >> 16)) + (y > (x * kTan40 >> 16)) + (x <= (y * kTan30 >> 16)) + (x <= (y * kTan10 >> 16));
  return reflect_bin(first_quadrant_bin, gx, gy);
}

// Return whether a region is large enough for HOG. The HOG features of a smaller region are zero.
KCP_HOST_DEVICE bool has_target_hog(const Rect& target) { return target.width() >= 3 && target.height() >= 3; }
KCP_HOST_DEVICE bool has_context_hog(const Rect& context) { return context.width() >= 4 && context.height() >= 4; }

// Returns one of the context's 2×2 cells, indexed in raster order. An odd last row or column is in no cell.
KCP_HOST_DEVICE Rect get_hog_cell(const Rect& context, int cell_index) {
  const int width = context.width() / 2, height = context.height() / 2;
  const int x = context.x0 + (cell_index & 1) * width, y = context.y0 + (cell_index >> 1) * height;
  return {x, y, x + width, y + height};
}

// HOG sums are accumulated for six regions: the context's four cells, its odd last row and column, and the target.
constexpr int kRemainderRegion = 4;
constexpr int kTargetRegion = 5;
constexpr int kHogRegions = 6;
using HogSums = int64_t[kHogRegions][kHogBins];

// Returns the reciprocal of the L2 norm of a block of cells.
template <int kCellCount>
KCP_HOST_DEVICE float compute_inverse_norm(const float (&block)[kCellCount][kHogBins]) {
  float squared_norm = 0;
  for (int bin = 0; bin < kHogBins; ++bin) {
    float bin_sum = 0;
    for (int cell = 0; cell < kCellCount; ++cell) bin_sum += block[cell][bin] * block[cell][bin];
    squared_norm += bin_sum;
  }
  return 1 / sqrtf(squared_norm + 1e-10f);
}

// Applies L2-Hys normalization to a block of cells.
//   sums: (kCellCount, kHogBins) fixed-point magnitude sums.
//   cell_area: in pixels.
//   output: (kCellCount · kHogBins,).
template <int kCellCount>
KCP_HOST_DEVICE void normalize_block(const int64_t (*sums)[kHogBins], int cell_area, float* output) {
  const float mean_scale = 1 / (static_cast<float>(cell_area) * kMagnitudeScale);
  float block[kCellCount][kHogBins];
  for (int cell = 0; cell < kCellCount; ++cell) {
    for (int bin = 0; bin < kHogBins; ++bin) block[cell][bin] = static_cast<float>(sums[cell][bin]) * mean_scale;
  }
  const float inverse_norm = compute_inverse_norm(block);
  for (auto& cell : block) {
    for (float& value : cell) value = min(value * inverse_norm, 0.2f);
  }
  const float clipped_inverse_norm = compute_inverse_norm(block);
  for (const auto& cell : block) {
    for (const float value : cell) *output++ = value * clipped_inverse_norm;
  }
}

// Writes the HOG of the target, of the context and of the context's cells to the RoI's (kFeatureCount,) `features`.
// The sums of a region that is too small for HOG must be zero.
KCP_HOST_DEVICE void write_hog(const Roi& roi, const HogSums& sums, float* features) {
  normalize_block<1>(sums + kTargetRegion, roi.target.area(), features + kHogOffset);
  int64_t context_sums[kHogBins] = {};
  KCP_NO_UNROLL
  for (int region = 0; region <= kRemainderRegion; ++region) {
    for (int bin = 0; bin < kHogBins; ++bin) context_sums[bin] += sums[region][bin];
  }
  normalize_block<1>(&context_sums, roi.context.area(), features + kHogOffset + kHogBins);
  normalize_block<4>(sums, max(get_hog_cell(roi.context, 0).area(), 1), features + kHogOffset + 2 * kHogBins);
}

}  // namespace kcpnet
