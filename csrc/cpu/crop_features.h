// The feature families that are computed separately for each RoI: geometry, GLCM and contrast.
#pragma once

#include <array>

#include "connected_components.h"

namespace kcpnet::cpu {

// compute_glcm_term() for every cell and term. Doubles hold the sums exactly and, unlike 64-bit integers, have a SIMD
// multiplication.
inline constexpr auto kGlcmTermTable = [] {
  std::array<std::array<double, kGlcmTermCount>, kGlcmCells> table{};
  for (int cell = 0; cell < kGlcmCells; ++cell) {
    for (int term = 0; term < kGlcmTermCount; ++term) {
      table[cell][term] = compute_glcm_term(term, cell / kGlcmLevels, cell % kGlcmLevels);
    }
  }
  return table;
}();

template <class Ops>
class CropFeatures {
 public:
  // Writes the families in `family_mask`, except HOG, to the RoI's (kFeatureCount,) `features`. The target must not be
  // empty.
  void compute(const Roi& roi, unsigned family_mask, float* features) {
    const PackedTarget target = pack_target(roi);
    if (family_mask & kGlcm) compute_glcm(target, features);
    if (!(family_mask & (kGeometry | kContrast))) return;

    uint32_t histogram[kGrayLevels + 4];
    Ops::compute_histogram(target.pixels, target.size, target.range, histogram);
    histogram[target.pixels[0]] -= target.size - roi.target.area();  // The padding repeats the first pixel.
    std::fill_n(features + kGeometryOffset, 3, 0.0f);
    std::fill_n(features + kContrastOffset, kContrastScales, 0.0f);
    if (family_mask & kGeometry && target.range.low < target.range.high) {
      components_.compute_geometry(target, histogram, features);
    }
    if (family_mask & kContrast) compute_contrast(roi, histogram, target.range, features);
  }

 private:
  static int align_size(int size) { return (size + kPackedAlignment - 1) / kPackedAlignment * kPackedAlignment; }

  PackedTarget pack_target(const Roi& roi) {
    const int width = roi.target.width(), height = roi.target.height(), pitch = width + 1;
    const int data_size = pitch * height, size = align_size(data_size), tail_size = size + pitch + 1 - data_size;
    uint8_t* pixels = pixel_buffer_.reserve(data_size + tail_size);
    uint8_t* mask = mask_buffer_.reserve(data_size + tail_size);
    const uint8_t first_pixel = *roi.image.at(roi.target.x0, roi.target.y0);
    Ops::copy_rect(roi.image, roi.target, pixels, pitch);
    std::memset(mask, 0xff, data_size);
    std::memset(mask + data_size, 0, tail_size);
    std::memset(pixels + data_size, first_pixel, tail_size);
    for (int row_end = width; row_end < data_size; row_end += pitch) {
      pixels[row_end] = first_pixel;
      mask[row_end] = 0;
    }
    return {pixels, mask, width, height, pitch, size, Ops::compute_value_range(pixels, size)};
  }

  static void compute_glcm(const PackedTarget& target, float* features) {
    const int min_level = target.range.low >> kGlcmShift;
    const int level_count = (target.range.high >> kGlcmShift) - min_level + 1;
    GlcmCounts counts;
    if (level_count > 1) {
      for (auto& matrix : counts) std::fill_n(matrix, level_count * kGlcmLevels, 0);
      Ops::count_pairs(target, min_level, level_count, counts);
    }
    for (int direction = 0; direction < kGlcmDirections; ++direction) {
      double terms[kGlcmTermCount] = {};
      GlcmSums sums;
      sums.squared_counts = 0;
      const auto add_cell = [&](int cell, int64_t count) {
        for (int term = 0; term < kGlcmTermCount; ++term) {
          terms[term] += static_cast<double>(count) * kGlcmTermTable[cell][term];
        }
        sums.squared_counts += count * count;
      };
      for (int row = 0; row < level_count; ++row) {
        for (int cell = row ? row * kGlcmLevels : 1; cell < row * kGlcmLevels + level_count; ++cell) {
          add_cell(cell, counts[direction][cell]);
        }
      }
      // Cell 0 is not counted. It holds all remaining pairs.
      const int pair_count =
          (target.width - abs_diff(get_direction_dx(direction), 0)) * (target.height - get_direction_dy(direction));
      add_cell(0, pair_count - static_cast<int64_t>(terms[kPairCount]));
      for (int term = 0; term < kGlcmTermCount; ++term) sums.terms[term] = static_cast<int64_t>(terms[term]);
      write_glcm(sums, direction, features);
    }
  }

  // `histogram` and `range` describe the target. The packed target is overwritten with the ring.
  void compute_contrast(const Roi& roi, const uint32_t* histogram, ValueRange range, float* features) {
    const Rect &target = roi.target, &context = roi.context;
    const int ring_area = context.area() - target.area();
    if (ring_area == 0 || range.low == range.high) return;
    uint8_t *const ring = pixel_buffer_.reserve(align_size(ring_area)), *output = ring;
    for (const Rect& margin :
         {Rect{context.x0, context.y0, context.x1, target.y0}, Rect{context.x0, target.y0, target.x0, target.y1},
          Rect{target.x1, target.y0, context.x1, target.y1}, Rect{context.x0, target.y1, context.x1, context.y1}}) {
      if (margin.empty()) continue;
      Ops::copy_rect(roi.image, margin, output, margin.width());
      output += margin.area();
    }
    std::memset(output, 0, kPackedAlignment);

    int target_top_k[kContrastScales], ring_top_k[kContrastScales];
    for (int scale = 0; scale < kContrastScales; ++scale) {
      target_top_k[scale] = compute_top_k(scale, context.area(), target.area());
      ring_top_k[scale] = compute_top_k(scale, context.area(), ring_area);
    }
    const IntensitySums target_sums = sum_histogram_intensities(histogram, range, target_top_k);
    const IntensitySums ring_sums = Ops::sum_intensities(ring, align_size(ring_area), ring_top_k);
    for (int scale = 0; scale < kContrastScales; ++scale) write_contrast(roi, target_sums, ring_sums, scale, features);
  }

  ScratchBuffer<uint8_t> pixel_buffer_, mask_buffer_;
  ConnectedComponents<Ops> components_;
};

}  // namespace kcpnet::cpu
