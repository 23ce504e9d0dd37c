// Properties of the gray-level co-occurrence matrix (GLCM), computed from integer sums over its cells.
#pragma once

#include "common.h"

namespace kcpnet {

constexpr int kGlcmShift = 4;  // Quantizes a gray level to a GLCM level.
constexpr int kGlcmLevels = kGrayLevels >> kGlcmShift;
constexpr int kGlcmCells = kGlcmLevels * kGlcmLevels;
constexpr int kGlcmDirections = 4;          // 0°, 45°, 90° and 135°.
constexpr int kHomogeneityScale = 1 << 20;  // The fixed-point scale of kHomogeneity.

// Return the offset in pixels from the first pixel of a pair to the second.
KCP_HOST_DEVICE int get_direction_dy(int direction) { return direction > 0; }
KCP_HOST_DEVICE int get_direction_dx(int direction) { return direction < 2 ? 1 : 2 - direction; }

// The quantities that are summed over all pixel pairs.
enum GlcmTerm {
  kPairCount,
  kAbsDifference,
  kHomogeneity,
  kSquaredDifference,
  kFirstLevel,
  kSecondLevel,
  kSquaredFirstLevel,
  kSquaredSecondLevel,
  kGlcmTermCount
};

// Returns what one pair of GLCM levels adds to the sum of the GlcmTerm `term`. All properties are invariant to a
// constant offset of the levels.
KCP_HOST_DEVICE constexpr int compute_glcm_term(int term, int first, int second) {
  const int difference = first < second ? second - first : first - second;
  switch (term) {
    case kPairCount: return 1;
    case kAbsDifference: return difference;
    case kHomogeneity: return kHomogeneityScale / (1 + difference * difference);
    case kSquaredDifference: return difference * difference;
    case kFirstLevel: return first;
    case kSecondLevel: return second;
    case kSquaredFirstLevel: return first * first;
    default: return second * second;
  }
}

// The sums over the GLCM of one direction.
struct GlcmSums {
  int64_t terms[kGlcmTermCount];
  int64_t squared_counts;
};

// Writes the dissimilarity, homogeneity, contrast, energy, correlation and angular second moment of `direction` to the
// RoI's (kFeatureCount,) `features`.
KCP_HOST_DEVICE void write_glcm(const GlcmSums& sums, int direction, float* features) {
  const int64_t* terms = sums.terms;
  const int64_t pair_count = terms[kPairCount];
  const int64_t product_sum = (terms[kSquaredFirstLevel] + terms[kSquaredSecondLevel] - terms[kSquaredDifference]) / 2;
  const double inverse_count = pair_count ? 1.0 / static_cast<double>(pair_count) : 0.0;
  const double variance_product =
      subtract_products(pair_count, terms[kSquaredFirstLevel], terms[kFirstLevel], terms[kFirstLevel]) *
      subtract_products(pair_count, terms[kSquaredSecondLevel], terms[kSecondLevel], terms[kSecondLevel]);
  const auto second_moment =
      static_cast<float>(static_cast<double>(sums.squared_counts) * inverse_count * inverse_count);
  float* output = features + kGlcmOffset + direction;
  output[0 * kGlcmDirections] = static_cast<float>(static_cast<double>(terms[kAbsDifference]) * inverse_count);
  output[1 * kGlcmDirections] =
      static_cast<float>(static_cast<double>(terms[kHomogeneity]) * inverse_count / kHomogeneityScale);
  output[2 * kGlcmDirections] = static_cast<float>(static_cast<double>(terms[kSquaredDifference]) * inverse_count);
  output[3 * kGlcmDirections] = sqrtf(second_moment);
  output[4 * kGlcmDirections] =
      variance_product > 0
          ? static_cast<float>(subtract_products(pair_count, product_sum, terms[kFirstLevel], terms[kSecondLevel]) /
                               sqrt(variance_product))
          : 1.0f;
  output[5 * kGlcmDirections] = second_moment;
}

}  // namespace kcpnet
