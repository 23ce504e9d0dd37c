// The inner loops in AVX2. PortableOps documents the public functions.
#pragma once

#include <immintrin.h>

#include "portable_ops.h"

#define KCP_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

namespace kcpnet::cpu {

struct Avx2Ops {
  KCP_AVX2 static void accumulate_gradients(const uint8_t* row, int64_t stride, int count, uint32_t* column_sums) {
    if (count < 16) return PortableOps::accumulate_gradients(row, stride, count, column_sums);
    constexpr int kChunkSize = 512;
    alignas(32) uint32_t magnitudes[kChunkSize + 16];
    alignas(32) uint16_t indices[kChunkSize + 16];
    for (int offset = 0; offset < count;) {
      const int chunk_size = count - offset < kChunkSize + 16 ? count - offset : kChunkSize;
      for (int x = 0; x < chunk_size; x += 16) {
        const int start = min(x, chunk_size - 16);  // The last vector overlaps the previous one.
        compute_gradients(row + offset + start, stride, start, magnitudes + start, indices + start);
      }
      uint32_t* sums = column_sums + offset * kHogBins;
#pragma GCC unroll 8
      for (int x = 0; x < chunk_size; ++x) sums[indices[x]] += magnitudes[x];
      offset += chunk_size;
    }
  }

  KCP_AVX2 static void accumulate_columns(const uint32_t* column_sums, int count, int64_t* sums) {
    __m256i low = load(sums), high = load(sums + 4);
    int64_t last = sums[8];
    for (const uint32_t* end = column_sums + count * kHogBins; column_sums != end; column_sums += kHogBins) {
      low = _mm256_add_epi64(low, _mm256_cvtepu32_epi64(load_128(column_sums)));
      high = _mm256_add_epi64(high, _mm256_cvtepu32_epi64(load_128(column_sums + 4)));
      last += column_sums[8];
    }
    store(sums, low);
    store(sums + 4, high);
    sums[8] = last;
  }

  KCP_AVX2 static int sum_horizontal_gradients(const Image& image, int x, int y, int count) {
    if (x + count + 33 > image.width) return PortableOps::sum_horizontal_gradients(image, x, y, count);
    const __m256i lane_indices =
        _mm256_setr_epi64x(0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110, 0x1f1e1d1c1b1a1918);
    const uint8_t* row = image.at(x, y);
    __m256i sum = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 32) {
      const __m256i mask = _mm256_cmpgt_epi8(broadcast_u8(min(count - i, 32)), lane_indices);
      sum = _mm256_add_epi64(sum, _mm256_sad_epu8(load(row + i + 1) & mask, load(row + i - 1) & mask));
    }
    return static_cast<int>(reduce_sum_i64(sum));
  }

  KCP_AVX2 static void copy_rect(const Image& image, const Rect& rect, uint8_t* output, int pitch) {
    const int width = rect.width(), height = rect.height();
    const int64_t stride = image.stride;
    if (rect.x0 + (width + 31) / 32 * 32 > image.width) return PortableOps::copy_rect(image, rect, output, pitch);
    const uint8_t* row = image.at(rect.x0, rect.y0);
    if (width <= 32) {
      for (int y = 0; y < height; ++y) store(output + y * pitch, load(row + y * stride));
      return;
    }
    for (int y = 0; y < height; ++y, output += pitch, row += stride) {
      for (int x = 0; x < width - 32; x += 32) store(output + x, load(row + x));
      store(output + width - 32, load(row + width - 32));
    }
  }

  KCP_AVX2 static ValueRange compute_value_range(const uint8_t* values, int size) {
    __m256i low = load(values), high = low;
    for (int i = 32; i < size; i += 32) {
      low = _mm256_min_epu8(low, load(values + i));
      high = _mm256_max_epu8(high, load(values + i));
    }
    return {reduce_min_u8(low), 255 - reduce_min_u8(~high)};
  }

  KCP_AVX2 static void compute_histogram(const uint8_t* values, int size, ValueRange range, uint32_t* histogram) {
    // Water spans few gray levels. One vector comparison per level is then faster than one increment per pixel.
    if (range.high - range.low >= 40) return PortableOps::compute_histogram(values, size, range, histogram);
    for (int value = range.low; value <= range.high; value += 4) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(histogram + value), count_equal(values, size, value, 1, 2, 3));
    }
  }

  KCP_AVX2 static void count_pairs(const PackedTarget& target, int min_level, int level_count, GlcmCounts& counts) {
    constexpr int kChunkSize = 2048;
    alignas(32) uint8_t cell_indices[kGlcmDirections][kChunkSize];
    const __m256i high_nibble = broadcast_u8(0xf0), min_value = broadcast_u8(min_level << kGlcmShift);
    for (int start = 0; start < target.size; start += kChunkSize) {
      const int chunk_size = min(target.size - start, kChunkSize);
      const uint8_t *pixels = target.pixels + start, *mask = target.mask + start;
      for (int i = 0; i < chunk_size; i += 32) {
        const __m256i first = _mm256_sub_epi8(load(pixels + i), min_value) & high_nibble, first_mask = load(mask + i);
        for (int direction = 0; direction < kGlcmDirections; ++direction) {
          const int j = i + target.get_pair_offset(direction);
          const __m256i second = _mm256_srli_epi16(_mm256_sub_epi8(load(pixels + j), min_value) & high_nibble, 4);
          store(cell_indices[direction] + i, (first | second) & first_mask & load(mask + j));
        }
      }
      if (level_count == 2) {
        for (int direction = 0; direction < kGlcmDirections; ++direction) {
          const __m128i cell_counts = count_equal(cell_indices[direction], chunk_size, 0, 1, 16, 17);
          counts[direction][1] += _mm_extract_epi32(cell_counts, 1);
          counts[direction][16] += _mm_extract_epi32(cell_counts, 2);
          counts[direction][17] += _mm_extract_epi32(cell_counts, 3);
        }
      } else if (level_count <= 4) {
        for (int direction = 0; direction < kGlcmDirections; ++direction) {
          for (int row_start = 0; row_start < level_count * kGlcmLevels; row_start += kGlcmLevels) {
            auto* cells = reinterpret_cast<__m128i*>(counts[direction] + row_start);
            _mm_storeu_si128(cells, _mm_add_epi32(load_128(cells), count_equal(cell_indices[direction], chunk_size,
                                                                               row_start, 1, 2, 3)));
          }
        }
      } else {
        // The dark water around a ship falls in cell 0, whose count is not needed. Skip the groups of eight pixels
        // that have no other cell.
        uint16_t group_offsets[kChunkSize / 8];
        int group_count = 0;
        for (int i = 0; i < chunk_size; i += 8) {
          uint64_t combined = 0;
          for (const auto& indices : cell_indices) combined |= load_u64(indices + i);
          group_offsets[group_count] = static_cast<uint16_t>(i);
          group_count += combined != 0;
        }
        for (int group = 0; group < group_count; ++group) {
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) {
            for (int direction = 0; direction < kGlcmDirections; ++direction) {
              ++counts[direction][cell_indices[direction][group_offsets[group] + i]];
            }
          }
        }
      }
    }
  }

  // The sum of the k largest values is Σ max(v − t, 0) + k·t, where t is the k-th largest value.
  KCP_AVX2 static IntensitySums sum_intensities(const uint8_t* values, int size, const int* top_k) {
    __m256i lane_maxima = _mm256_setzero_si256(), lane_sums = lane_maxima;
    for (int i = 0; i < size; i += 32) {
      lane_maxima = _mm256_max_epu8(lane_maxima, load(values + i));
      lane_sums = _mm256_add_epi64(lane_sums, _mm256_sad_epu8(load(values + i), _mm256_setzero_si256()));
    }
    IntensitySums sums{reduce_sum_i64(lane_sums), {}};
    // Bisect for t at all scales at once. At least 32 values reach the smallest of the 32 lane maxima.
    const int lower_bound = top_k[kContrastScales - 1] <= 32 ? reduce_min_u8(lane_maxima) : 0;
    const int upper_bound = 255 - reduce_min_u8(~lane_maxima);
    int low[] = {lower_bound, lower_bound, lower_bound}, high[] = {upper_bound, upper_bound, upper_bound};
    for (int interval = upper_bound - lower_bound; interval > 0; interval >>= 1) {
      int middle[kContrastScales];
      alignas(16) int counts[4];
      for (int scale = 0; scale < kContrastScales; ++scale) middle[scale] = (low[scale] + high[scale] + 1) / 2;
      _mm_store_si128(reinterpret_cast<__m128i*>(counts), count_greater_equal(values, size, middle));
      for (int scale = 0; scale < kContrastScales; ++scale) {
        const bool is_lower_bound = counts[scale] >= top_k[scale];
        low[scale] = is_lower_bound ? middle[scale] : low[scale];
        high[scale] = is_lower_bound ? high[scale] : middle[scale] - 1;
      }
    }
    __m256i excess_sums[kContrastScales] = {};
    for (int i = 0; i < size; i += 32) {
      for (int scale = 0; scale < kContrastScales; ++scale) {
        const __m256i excess = _mm256_subs_epu8(load(values + i), broadcast_u8(low[scale]));
        excess_sums[scale] = _mm256_add_epi64(excess_sums[scale], _mm256_sad_epu8(excess, _mm256_setzero_si256()));
      }
    }
    for (int scale = 0; scale < kContrastScales; ++scale) {
      sums.top_k[scale] = reduce_sum_i64(excess_sums[scale]) + int64_t{top_k[scale]} * low[scale];
    }
    return sums;
  }

  KCP_AVX2 static uint64_t compute_foreground_bits(const PackedTarget& target, int offset, int threshold) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 32) {
      const __m256i foreground = is_greater_equal_u8(load(target.pixels + offset + i), broadcast_u8(threshold + 1));
      bits |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(foreground & load(target.mask + offset + i)))} << i;
    }
    return bits;
  }

  KCP_AVX2 static int count_trailing_zeros(uint64_t bits) { return static_cast<int>(_tzcnt_u64(bits)); }

  // Processes eight edges per iteration, so it reads and writes the padding of both buffers.
  KCP_AVX2 static void compute_edge_rectangles(const Point* convex_hull, int vertex_count, EdgeRectangle* rectangles) {
    for (int first = 0; first < vertex_count; first += 8) {
      const __m256i start = load(convex_hull + first), edge = _mm256_sub_epi16(load(convex_hull + first + 1), start);
      const __m256i swapped = _mm256_slli_epi32(edge, 16) | _mm256_srli_epi32(edge, 16);
      const __m256i normal = _mm256_sign_epi16(swapped, _mm256_set1_epi32(static_cast<int>(0xffff0001)));
      __m256i min_projection = _mm256_setzero_si256(), max_projection = min_projection, normal_extent = min_projection;
      for (int i = 0; i < vertex_count; ++i) {
        int32_t vertex;
        std::memcpy(&vertex, convex_hull + i, sizeof vertex);
        const __m256i offset = _mm256_sub_epi16(_mm256_set1_epi32(vertex), start);
        const __m256i projection = _mm256_madd_epi16(offset, edge);
        min_projection = _mm256_min_epi32(min_projection, projection);
        max_projection = _mm256_max_epi32(max_projection, projection);
        normal_extent = _mm256_max_epi32(normal_extent, _mm256_madd_epi16(offset, normal));
      }
      alignas(32) int fields[3][8];
      store(fields[0], _mm256_sub_epi32(max_projection, min_projection));
      store(fields[1], normal_extent);
      store(fields[2], _mm256_madd_epi16(edge, edge));
      for (int i = 0; i < 8; ++i) rectangles[first + i] = {fields[0][i], fields[1][i], fields[2][i]};
    }
  }

 private:
  // 8-bit counters are flushed after this many values, before they can overflow.
  static constexpr int kFlushInterval = 254 * 32;

  KCP_AVX2 static __m256i load(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }
  KCP_AVX2 static __m128i load_128(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
  KCP_AVX2 static __m256i load_u8_as_i16(const uint8_t* source) { return _mm256_cvtepu8_epi16(load_128(source)); }
  KCP_AVX2 static __m256i broadcast_u8(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }

  static uint64_t load_u64(const uint8_t* source) {
    uint64_t value;
    std::memcpy(&value, source, sizeof value);
    return value;
  }

  KCP_AVX2 static void store(void* destination, __m256i value) {
    _mm256_storeu_si256(static_cast<__m256i*>(destination), value);
  }

  KCP_AVX2 static __m256i is_greater_equal_u8(__m256i a, __m256i b) {
    return _mm256_cmpeq_epi8(_mm256_max_epu8(a, b), a);
  }

  KCP_AVX2 static int64_t reduce_sum_i64(__m256i values) {
    const __m128i half = _mm_add_epi64(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
    return _mm_cvtsi128_si64(half) + _mm_extract_epi64(half, 1);
  }

  KCP_AVX2 static int reduce_min_u8(__m256i values) {
    const __m128i half = _mm_min_epu8(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
    return _mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu8(half, _mm_srli_epi16(half, 8)))) & 0xff;
  }

  // Returns the 32-bit sum of each of four vectors of 8-bit counters.
  KCP_AVX2 static __m128i reduce_counters(const __m256i (&counters)[4]) {
    __m256i sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = _mm256_sad_epu8(counters[i], _mm256_setzero_si256());
    const __m256i low = sums[0] | _mm256_slli_epi64(sums[1], 32), high = sums[2] | _mm256_slli_epi64(sums[3], 32);
    const __m256i combined = _mm256_add_epi32(_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
    return _mm_add_epi32(_mm256_castsi256_si128(combined), _mm256_extracti128_si256(combined, 1));
  }

  // Returns four counts: of the values that equal `base`, and `base` plus each offset.
  KCP_AVX2 static __m128i count_equal(const uint8_t* values, int size, int base, int offset1, int offset2,
                                      int offset3) {
    const __m256i keys[] = {broadcast_u8(base), broadcast_u8(base + offset1), broadcast_u8(base + offset2),
                            broadcast_u8(base + offset3)};
    __m128i counts = _mm_setzero_si128();
    for (int start = 0; start < size; start += kFlushInterval) {
      __m256i counters[4] = {};
      for (int i = start, end = min(size, start + kFlushInterval); i < end; i += 32) {
        const __m256i block = load(values + i);
        for (int k = 0; k < 4; ++k) counters[k] = _mm256_sub_epi8(counters[k], _mm256_cmpeq_epi8(block, keys[k]));
      }
      counts = _mm_add_epi32(counts, reduce_counters(counters));
    }
    return counts;
  }

  // Returns the number of values that are greater than or equal to each of three `thresholds`.
  KCP_AVX2 static __m128i count_greater_equal(const uint8_t* values, int size, const int* thresholds) {
    const __m256i keys[] = {broadcast_u8(thresholds[0]), broadcast_u8(thresholds[1]), broadcast_u8(thresholds[2])};
    __m128i counts = _mm_setzero_si128();
    for (int start = 0; start < size; start += kFlushInterval) {
      __m256i counters[4] = {};
      for (int i = start, end = min(size, start + kFlushInterval); i < end; i += 32) {
        const __m256i block = load(values + i);
        for (int k = 0; k < 3; ++k) counters[k] = _mm256_sub_epi8(counters[k], is_greater_equal_u8(block, keys[k]));
      }
      counts = _mm_add_epi32(counts, reduce_counters(counters));
    }
    return counts;
  }

  // Returns −1 in the 16-bit lanes where a > b·tangent, and 0 in the others. `tangent` is in 16-bit fixed point.
  KCP_AVX2 static __m256i compare_slope(__m256i a, __m256i b, int tangent) {
    return _mm256_cmpgt_epi16(a, _mm256_mulhi_epu16(b, _mm256_set1_epi16(static_cast<int16_t>(tangent))));
  }

  // Vectorized compute_gradient_magnitude() of eight interleaved 16-bit (gx, gy) pairs.
  KCP_AVX2 static __m256i compute_magnitudes(__m256i gradients) {
    const __m256 magnitudes = _mm256_sqrt_ps(_mm256_cvtepi32_ps(_mm256_madd_epi16(gradients, gradients)));
    return _mm256_cvttps_epi32(magnitudes * _mm256_set1_ps(kMagnitudeScale) + _mm256_set1_ps(0.5f));
  }

  // Writes the gradient magnitudes of 16 pixels, and their `indices` into the column sums: kHogBins·column + bin.
  KCP_AVX2 static void compute_gradients(const uint8_t* row, int64_t stride, int first_column, uint32_t* magnitudes,
                                         uint16_t* indices) {
    const __m256i gx = _mm256_sub_epi16(load_u8_as_i16(row + 1), load_u8_as_i16(row - 1));
    const __m256i gy = _mm256_sub_epi16(load_u8_as_i16(row + stride), load_u8_as_i16(row - stride));
    const __m256i x = _mm256_abs_epi16(gx), y = _mm256_abs_epi16(gy);
    // A true comparison is −1, so `centered_bin` is the first-quadrant bin minus 4, and reflection negates it.
    const __m256i steep = _mm256_add_epi16(compare_slope(y, x, kTan20), compare_slope(y, x, kTan40));
    const __m256i shallow = _mm256_add_epi16(compare_slope(x, y, kTan30), compare_slope(x, y, kTan10));
    const __m256i centered_bin = _mm256_sub_epi16(_mm256_sub_epi16(shallow, steep), _mm256_set1_epi16(2));
    const __m256i reflected_bin = _mm256_sign_epi16(centered_bin, _mm256_sign_epi16(gx, gy) | _mm256_set1_epi16(1));
    const __m256i center_offsets =
        _mm256_setr_epi16(4, 13, 22, 31, 40, 49, 58, 67, 76, 85, 94, 103, 112, 121, 130, 139);
    const __m256i center_indices =
        _mm256_add_epi16(center_offsets, _mm256_set1_epi16(static_cast<int16_t>(first_column * kHogBins)));
    store(indices, _mm256_add_epi16(center_indices, reflected_bin));
    const __m256i low = compute_magnitudes(_mm256_unpacklo_epi16(x, y));
    const __m256i high = compute_magnitudes(_mm256_unpackhi_epi16(x, y));
    store(magnitudes, _mm256_permute2x128_si256(low, high, 0x20));
    store(magnitudes + 8, _mm256_permute2x128_si256(low, high, 0x31));
  }
};

}  // namespace kcpnet::cpu
