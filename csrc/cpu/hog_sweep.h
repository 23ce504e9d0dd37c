// HOG for a group of nearby RoIs, by a sweep line over the pixels that they cover.
//
// Each column has a running sum per bin. A prefix query adds up a range of columns when the sweep line reaches its row,
// and the histogram of a rectangle is the difference of two queries. Each gradient is therefore computed once, however
// many RoIs contain it. Only the border of a crop, where one gradient component is zero, is computed per RoI.
#pragma once

#include <utility>

#include "portable_ops.h"
#include "scratch_buffer.h"

namespace kcpnet::cpu {

template <class Ops>
class HogSweep {
 public:
  // Writes the HOG features of the (roi_count,) rows `roi_indices` to batch.output. These RoIs must be in the same
  // image, and their targets must not be empty.
  void compute(const Batch& batch, const int64_t* roi_indices, int roi_count) {
    Roi* rois = roi_buffer_.reserve(roi_count);
    PrefixQuery* queries = query_buffer_.reserve(roi_count * kQueriesPerRoi);
    Rect bounds{kMaxSide, kMaxSide, 0, 0};
    for (int i = 0; i < roi_count; ++i) {
      rois[i] = locate_roi(batch, roi_indices[i]);
      initialize_queries(rois[i], queries + i * kQueriesPerRoi);
      const Rect interior = get_interior(rois[i].context);
      if (interior.empty()) continue;
      bounds = {min(bounds.x0, interior.x0), min(bounds.y0, interior.y0), max(bounds.x1, interior.x1),
                max(bounds.y1, interior.y1)};
    }
    for (int y = bounds.y0; y < bounds.y1; y += kWindowSize) {
      for (int x = bounds.x0; x < bounds.x1; x += kWindowSize) {
        sweep_window({x, y, min(x + kWindowSize, bounds.x1), min(y + kWindowSize, bounds.y1)}, rois, queries,
                     roi_count);
      }
    }
    for (int i = 0; i < roi_count; ++i) {
      finalize_roi(rois[i], queries + i * kQueriesPerRoi, batch.output + roi_indices[i] * kFeatureCount);
    }
  }

 private:
  // The side in pixels of the window that one sweep covers. Its column sums fit in the L1 cache and in 32 bits.
  static constexpr int kWindowSize = 1008;
  // Coverage by RoIs is tracked in chunks of this size in pixels. One row of chunks fits in a 64-bit mask.
  static constexpr int kChunkWidth = 16;
  static constexpr int kChunkHeight = 4;
  static_assert(kWindowSize <= kMaxMagnitudesPerSum && kWindowSize < 64 * kChunkWidth);
  // The left and right half at the top, middle and bottom of the context, then the top and bottom of the target.
  static constexpr int kQueriesPerRoi = 8;

  // The histogram of the swept pixels above row `y`, in columns [x0, x1).
  struct PrefixQuery {
    int64_t sums[kHogBins];
    int y, x0, x1;
    int next;  // The index of the next query on the same row, or −1.
  };

  static Rect get_interior(const Rect& crop) { return {crop.x0 + 1, crop.y0 + 1, crop.x1 - 1, crop.y1 - 1}; }

  static void initialize_queries(const Roi& roi, PrefixQuery* queries) {
    std::fill_n(queries, kQueriesPerRoi, PrefixQuery{});
    const auto set_query = [&](int index, int y, int x0, int x1) {
      queries[index].y = y;
      queries[index].x0 = x0;
      queries[index].x1 = x1;
    };
    if (has_context_hog(roi.context)) {
      const Rect interior = get_interior(roi.context), first_cell = get_hog_cell(roi.context, 0);
      const int rows[] = {interior.y0, first_cell.y1, interior.y1};
      for (int i = 0; i < 3; ++i) {
        set_query(2 * i, rows[i], interior.x0, first_cell.x1);
        set_query(2 * i + 1, rows[i], first_cell.x1, interior.x1);
      }
    }
    if (has_target_hog(roi.target)) {
      const Rect interior = get_interior(roi.target);
      set_query(6, interior.y0, interior.x0, interior.x1);
      set_query(7, interior.y1, interior.x0, interior.x1);
    }
  }

  // Returns the intersection of `rect` and `window`, in window coordinates.
  static Rect clip_to_window(const Rect& window, const Rect& rect) {
    return {clamp(rect.x0 - window.x0, 0, window.width()), clamp(rect.y0 - window.y0, 0, window.height()),
            clamp(rect.x1 - window.x0, 0, window.width()), clamp(rect.y1 - window.y0, 0, window.height())};
  }

  // Adds the gradients inside `window` to the queries.
  void sweep_window(const Rect& window, const Roi* rois, PrefixQuery* queries, int roi_count) {
    const int width = window.width(), height = window.height();
    uint32_t* column_sums = column_sum_buffer_.reserve(width * kHogBins);
    uint64_t coverage_masks[kWindowSize / kChunkHeight + 1];
    int query_lists[kWindowSize + 1];  // The head of each row's linked list of queries.
    std::fill_n(column_sums, width * kHogBins, 0);
    std::fill_n(coverage_masks, height / kChunkHeight + 1, 0);
    std::fill_n(query_lists, height + 1, -1);
    for (int i = 0; i < roi_count; ++i) {
      const Rect clipped = clip_to_window(window, get_interior(rois[i].context));
      if (clipped.empty()) continue;
      const uint64_t mask = (uint64_t{2} << (clipped.x1 - 1) / kChunkWidth) - (uint64_t{1} << clipped.x0 / kChunkWidth);
      for (int chunk_row = clipped.y0 / kChunkHeight; chunk_row <= (clipped.y1 - 1) / kChunkHeight; ++chunk_row) {
        coverage_masks[chunk_row] |= mask;
      }
      for (int index = i * kQueriesPerRoi; index < (i + 1) * kQueriesPerRoi; ++index) {
        queries[index].next = std::exchange(query_lists[clamp(queries[index].y - window.y0, 0, height)], index);
      }
    }

    const Image image = rois[0].image;
    for (int y = 0;; ++y) {
      for (int index = query_lists[y]; index >= 0; index = queries[index].next) {
        const int x0 = clamp(queries[index].x0 - window.x0, 0, width);
        const int x1 = clamp(queries[index].x1 - window.x0, 0, width);
        Ops::accumulate_columns(column_sums + x0 * kHogBins, x1 - x0, queries[index].sums);
      }
      if (y == height) return;
      for (uint64_t mask = coverage_masks[y / kChunkHeight]; mask;) {
        // The carry clears the lowest run of set bits, and sets the bit after it.
        const uint64_t carried = mask + (mask & -mask);
        const int x0 = __builtin_ctzll(mask) * kChunkWidth, x1 = min(__builtin_ctzll(carried) * kChunkWidth, width);
        Ops::accumulate_gradients(image.at(window.x0 + x0, window.y0 + y), image.stride, x1 - x0,
                                  column_sums + x0 * kHogBins);
        mask &= carried;
      }
    }
  }

  // Adds rows [y0, y1) of the crop's first and last column, where gradients are vertical, to two histograms.
  static void add_border_columns(const Image& image, const Rect& crop, int y0, int y1, int64_t* left_sums,
                                 int64_t* right_sums) {
    const uint8_t* row = image.at(crop.x0, y0);
    const int64_t stride = image.stride, last_column = crop.width() - 1;
    int left_sum = 0, right_sum = 0;
    for (int y = y0; y < y1; ++y, row += stride) {
      left_sum += std::abs(row[stride] - row[-stride]);
      right_sum += std::abs(row[last_column + stride] - row[last_column - stride]);
    }
    left_sums[kVerticalBin] += int64_t{left_sum} * kMagnitudeScale;
    right_sums[kVerticalBin] += int64_t{right_sum} * kMagnitudeScale;
  }

  // Adds columns [x0, x1) of a crop's first or last row `y`, where gradients are horizontal, to a histogram.
  static void add_border_row(const Image& image, int y, int x0, int x1, int64_t* sums) {
    sums[kHorizontalBin] += int64_t{Ops::sum_horizontal_gradients(image, x0, y, x1 - x0)} * kMagnitudeScale;
  }

  // Adds the borders to the results of a RoI's queries, and writes its HOG features.
  static void finalize_roi(const Roi& roi, const PrefixQuery* queries, float* features) {
    HogSums sums;
    for (int bin = 0; bin < kHogBins; ++bin) {
      for (int cell = 0; cell < 4; ++cell) sums[cell][bin] = queries[cell + 2].sums[bin] - queries[cell].sums[bin];
      sums[kTargetRegion][bin] = queries[7].sums[bin] - queries[6].sums[bin];
      sums[kRemainderRegion][bin] = 0;
    }
    if (has_target_hog(roi.target)) {
      const Rect interior = get_interior(roi.target);
      add_border_columns(roi.image, roi.target, interior.y0, interior.y1, sums[kTargetRegion], sums[kTargetRegion]);
      add_border_row(roi.image, roi.target.y0, interior.x0, interior.x1, sums[kTargetRegion]);
      add_border_row(roi.image, interior.y1, interior.x0, interior.x1, sums[kTargetRegion]);
    }
    if (has_context_hog(roi.context)) {
      const Rect context = roi.context, interior = get_interior(context), first_cell = get_hog_cell(context, 0);
      const auto get_sums = [&](int cell, int is_remainder = 0) {
        return sums[is_remainder ? kRemainderRegion : cell];
      };
      const int is_width_odd = context.width() & 1, is_height_odd = context.height() & 1;
      add_border_columns(roi.image, context, interior.y0, first_cell.y1, get_sums(0), get_sums(1, is_width_odd));
      add_border_columns(roi.image, context, first_cell.y1, interior.y1, get_sums(2), get_sums(3, is_width_odd));
      add_border_row(roi.image, context.y0, interior.x0, first_cell.x1, get_sums(0));
      add_border_row(roi.image, context.y0, first_cell.x1, interior.x1, get_sums(1));
      add_border_row(roi.image, interior.y1, interior.x0, first_cell.x1, get_sums(2, is_height_odd));
      add_border_row(roi.image, interior.y1, first_cell.x1, interior.x1, get_sums(3, is_height_odd));
    }
    write_hog(roi, sums, features);
  }

  ScratchBuffer<Roi> roi_buffer_;
  ScratchBuffer<PrefixQuery> query_buffer_;
  ScratchBuffer<uint32_t> column_sum_buffer_;
};

}  // namespace kcpnet::cpu
