#include "rotated_boxes.h"

#include <algorithm>

namespace kcpnet::cpu {
namespace {

constexpr int kRoisPerTask = 16;

// For each row of cells, sums the pixels vertically, which the compiler vectorizes, and then horizontally.
void sum_cells(const Image& image, const RotatedBoxEstimator& estimator, CellSums& cells) {
  const GridAxis columns = estimator.columns, rows = estimator.rows;
  int last_pixels[kGridSize];
  int carry_weights[kGridSize];  // The overlap of each cell's last pixel with the next cell.
  for (int column = 0; column < columns.cell_count; ++column) {
    last_pixels[column] = columns.get_end_pixel(column) - 1;
    carry_weights[column] = columns.cell_count - columns.compute_overlap(column, last_pixels[column]);
  }
  uint32_t vertical_sums[kMaxSide];
  for (int row = 0; row < rows.cell_count; ++row) {
    std::fill_n(vertical_sums, columns.pixel_count, 0);
    for (int y = rows.get_begin_pixel(row), end_y = rows.get_end_pixel(row); y < end_y; ++y) {
      const uint8_t* pixels = image.at(estimator.context.x0, estimator.context.y0 + y);
      const auto weight = static_cast<uint8_t>(rows.compute_overlap(row, y));
      for (int x = 0; x < columns.pixel_count; ++x) vertical_sums[x] += static_cast<uint16_t>(weight * pixels[x]);
    }
    int64_t carry_in = 0;
    for (int column = 0, x = 0; column < columns.cell_count; ++column) {
      int64_t sum = 0;
      for (; x <= last_pixels[column]; ++x) sum += vertical_sums[x];
      const int64_t carry_out = int64_t{vertical_sums[x - 1]} * carry_weights[column];
      cells[row][column] = carry_in + sum * columns.cell_count - carry_out;
      carry_in = carry_out;
    }
  }
}

void estimate_rotated_box(const Batch& batch, int64_t roi_index) {
  float* rotated_box = batch.output + roi_index * kRotatedBoxColumns;
  const Roi roi = locate_roi(batch, roi_index);
  if (roi.target.empty()) return write_invalid_rotated_box(rotated_box);
  const RotatedBoxEstimator estimator(roi, batch.rois + kRoiColumns * roi_index);
  CellSums cells;
  sum_cells(roi.image, estimator, cells);
  double squared_dx[kGridSize];
  for (int column = 0; column < estimator.columns.cell_count; ++column) {
    squared_dx[column] = estimator.compute_squared_dx(column);
  }
  StructureTensor tensor{};
  for (int row = 1; row + 1 < estimator.rows.cell_count; ++row) {
    tensor.add(estimator.compute_row_tensor(cells, squared_dx, row));
  }
  estimator.write_rotated_box(tensor, rotated_box);
}

}  // namespace

void estimate_rotated_boxes(const Batch& batch, int thread_count) {
#pragma omp parallel for schedule(dynamic, kRoisPerTask) num_threads(thread_count) if (batch.roi_count > kRoisPerTask)
  for (int64_t roi_index = 0; roi_index < batch.roi_count; ++roi_index) estimate_rotated_box(batch, roi_index);
}

}  // namespace kcpnet::cpu
