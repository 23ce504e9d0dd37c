// The inner loops in portable C++. A SIMD implementation must produce the same integers.
#pragma once

#include <algorithm>
#include <cstring>

#include "../features/contrast.h"
#include "../features/geometry.h"
#include "../features/glcm.h"
#include "../features/hog.h"

namespace kcpnet::cpu {

// Packed buffers are padded to a multiple of this many bytes.
constexpr int kPackedAlignment = 64;

// A range of gray levels.
struct ValueRange {
  int low, high;  // Both inclusive.
};

// A contiguous copy of a target with one padding byte after each row, so that loops can ignore row boundaries.
// Both arrays extend one row past `size`.
struct PackedTarget {
  const uint8_t* pixels;  // Padding bytes repeat the first pixel.
  const uint8_t* mask;    // 0xff for pixels and 0 for padding.
  int width, height;
  int pitch;  // Bytes per row.
  int size;   // In bytes, a multiple of kPackedAlignment.
  ValueRange range;

  // Returns the offset in bytes from the first pixel of a GLCM pair to the second.
  int get_pair_offset(int direction) const { return get_direction_dy(direction) * pitch + get_direction_dx(direction); }
};

using GlcmCounts = uint32_t[kGlcmDirections][kGlcmCells];

// Returns the intensity sums of a region.
//   histogram: (kGrayLevels,) pixel counts. Only the bins in `range` are read.
//   top_k: (kContrastScales,) the results of compute_top_k().
inline IntensitySums sum_histogram_intensities(const uint32_t* histogram, ValueRange range, const int* top_k) {
  IntensitySums sums{};
  int value = range.high;
  for (int brighter_count = 0; value >= range.low && brighter_count < top_k[kContrastScales - 1]; --value) {
    const int bin_count = static_cast<int>(histogram[value]);
    for (int scale = 0; scale < kContrastScales; ++scale) {
      sums.top_k[scale] += int64_t{value} * count_in_top_k(top_k[scale], brighter_count, bin_count);
    }
    brighter_count += bin_count;
  }
  for (value = range.low; value <= range.high; ++value) sums.total += int64_t{histogram[value]} * value;
  return sums;
}

// The interface of the `Ops` template parameter. Every `size` is a multiple of kPackedAlignment.
struct PortableOps {
  // Adds the gradient magnitude of each of `count` pixels from `row` to its bin in the (count, kHogBins) `column_sums`.
  // The four neighbors of every pixel must be inside the image, which has `stride` bytes per row.
  static void accumulate_gradients(const uint8_t* row, int64_t stride, int count, uint32_t* column_sums) {
    for (int x = 0; x < count; ++x) {
      const int gx = row[x + 1] - row[x - 1], gy = row[x + stride] - row[x - stride];
      column_sums[x * kHogBins + compute_gradient_bin(gx, gy)] += compute_gradient_magnitude(gx, gy);
    }
  }

  // Adds the (count, kHogBins) `column_sums` to the (kHogBins,) `sums`.
  static void accumulate_columns(const uint32_t* column_sums, int count, int64_t* sums) {
    for (int x = 0; x < count; ++x) {
      for (int bin = 0; bin < kHogBins; ++bin) sums[bin] += column_sums[x * kHogBins + bin];
    }
  }

  // Returns the sum of |gx| over `count` pixels of a row, starting at (x, y).
  static int sum_horizontal_gradients(const Image& image, int x, int y, int count) {
    const uint8_t* row = image.at(x, y);
    int sum = 0;
    for (int i = 0; i < count; ++i) sum += abs_diff(row[i + 1], row[i - 1]);
    return sum;
  }

  // Copies `rect` to `output`, which has `pitch` bytes per row. An implementation may write up to kScratchPadding bytes
  // past the end of each row.
  static void copy_rect(const Image& image, const Rect& rect, uint8_t* output, int pitch) {
    for (int y = rect.y0; y < rect.y1; ++y, output += pitch) std::memcpy(output, image.at(rect.x0, y), rect.width());
  }

  // Returns the minimum and the maximum of the (size,) `values`.
  static ValueRange compute_value_range(const uint8_t* values, int size) {
    uint8_t low = 255, high = 0;
    for (int i = 0; i < size; ++i) {
      low = min(low, values[i]);
      high = max(high, values[i]);
    }
    return {low, high};
  }

  // Sets the bins of `histogram` in `range`, which must contain all (size,) `values`. An implementation may overwrite
  // three more bins.
  static void compute_histogram(const uint8_t* values, int size, ValueRange range, uint32_t* histogram) {
    // With one table, repeated values would form a dependency chain on a single counter.
    uint32_t tables[4][kGrayLevels + 8];
    for (auto& table : tables) std::fill(table + range.low, table + range.high + 1, 0);
    for (int i = 0; i < size; i += 4) {
      for (int lane = 0; lane < 4; ++lane) ++tables[lane][values[i + lane]];
    }
    for (int value = range.low; value <= range.high; ++value) {
      histogram[value] = tables[0][value] + tables[1][value] + tables[2][value] + tables[3][value];
    }
  }

  // Adds each pixel pair to cell kGlcmLevels·first + second of `counts`. Cell 0 is undefined afterward.
  //   min_level: the target's lowest GLCM level, which is subtracted from both levels of a pair.
  //   level_count: the number of GLCM levels from the target's lowest to its highest.
  static void count_pairs(const PackedTarget& target, int min_level, int /*level_count*/, GlcmCounts& counts) {
    for (int i = 0; i < target.size; ++i) {
      if (!target.mask[i]) continue;
      const int first = (target.pixels[i] >> kGlcmShift) - min_level;
      for (int direction = 0; direction < kGlcmDirections; ++direction) {
        const int j = i + target.get_pair_offset(direction);
        counts[direction][first * kGlcmLevels + (target.pixels[j] >> kGlcmShift) - min_level] += target.mask[j] & 1;
      }
    }
  }

  // Returns the intensity sums of the (size,) zero-padded `values`, for the (kContrastScales,) counts `top_k`.
  static IntensitySums sum_intensities(const uint8_t* values, int size, const int* top_k) {
    uint32_t histogram[kGrayLevels];
    const ValueRange range = compute_value_range(values, size);
    compute_histogram(values, size, range, histogram);
    return sum_histogram_intensities(histogram, range, top_k);
  }

  // Returns one bit for each of the 64 bytes from `offset`, which is set for a pixel above `threshold`.
  static uint64_t compute_foreground_bits(const PackedTarget& target, int offset, int threshold) {
    uint8_t is_foreground[64];
    for (int i = 0; i < 64; ++i) {
      is_foreground[i] = (target.pixels[offset + i] & target.mask[offset + i]) > static_cast<uint8_t>(threshold);
    }
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) {
      uint64_t word;
      std::memcpy(&word, is_foreground + i, sizeof word);
      bits |= word * 0x0102040810204080 >> 56 << i;  // The top byte of the product collects each byte's low bit.
    }
    return bits;
  }

  static int count_trailing_zeros(uint64_t bits) { return bits ? __builtin_ctzll(bits) : 64; }

  // Writes the bounding rectangle on each edge of the (vertex_count,) `convex_hull` to `rectangles`. Both arrays must
  // be scratch buffers, and the first vertex must be repeated after the last.
  static void compute_edge_rectangles(const Point* convex_hull, int vertex_count, EdgeRectangle* rectangles) {
    for (int i = 0; i < vertex_count; ++i) rectangles[i] = compute_edge_rectangle(convex_hull, vertex_count, i);
  }
};

}  // namespace kcpnet::cpu
