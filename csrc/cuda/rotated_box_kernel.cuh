// The rotated box kernel: one block per RoI, and one thread per grid cell, or one warp per cell of a large RoI.
#pragma once

#include "../features/rotated_box.h"
#include "team.cuh"

namespace kcpnet::cuda {

constexpr int kMinRotatedBoxThreads = ceil_div(kGridSize * kGridSize, kWarpSize) * kWarpSize;
constexpr int kMaxRotatedBoxThreads = 1024;
// With at most this many RoIs, the device has idle threads even if every block has kMaxRotatedBoxThreads.
constexpr int kMaxRoisForLargeBlocks = 128;

// Returns whether the cells of `context` are wide enough to occupy half a warp, and large enough to repay a reduction.
KCP_HOST_DEVICE bool has_large_cells(const Rect& context) {
  return context.width() >= kGridSize * kWarpSize / 2 && context.area() >= 384 * 384;
}

// The shared memory of kcpnet_hulls.
struct RotatedBoxKernelState {
  CellSums cells;
  double squared_dx[kGridSize];
  StructureTensor row_tensors[kGridSize];
};

// Returns one element of CellSums.
__device__ inline int64_t sum_cell(const Image& image, const RotatedBoxEstimator& estimator, int column, int row) {
  const int begin_x = estimator.columns.get_begin_pixel(column), end_x = estimator.columns.get_end_pixel(column);
  int64_t sum = 0;
  for (int y = estimator.rows.get_begin_pixel(row), end_y = estimator.rows.get_end_pixel(row); y < end_y; ++y) {
    const uint8_t* pixels = image.at(estimator.context.x0, estimator.context.y0 + y);
    int row_sum = 0;
    for (int x = begin_x; x < end_x; ++x) row_sum += pixels[x] * estimator.columns.compute_overlap(column, x);
    sum += row_sum * estimator.rows.compute_overlap(row, y);
  }
  return sum;
}

// Returns the result of sum_cell() to every lane. Each lane sums whole columns of pixels, so the loads are coalesced.
//   kRowsPerLoad: the number of rows whose loads overlap. Each needs a register.
template <int kRowsPerLoad>
__device__ inline int64_t sum_cell_in_warp(const Image& image, const RotatedBoxEstimator& estimator, int column,
                                           int row) {
  const GridAxis &columns = estimator.columns, &rows = estimator.rows;
  const int first_y = rows.get_begin_pixel(row), last_y = rows.get_end_pixel(row) - 1;
  const int end_x = columns.get_end_pixel(column);
  int64_t sum = 0;
  KCP_NO_UNROLL
  for (int x = columns.get_begin_pixel(column) + get_lane_index(); x < end_x; x += kWarpSize) {
    const uint8_t* pixel = image.at(estimator.context.x0 + x, estimator.context.y0 + first_y);
    // Only the first and the last row can overlap the cell partially.
    int column_sum = *pixel * rows.compute_overlap(row, first_y);
    if (last_y > first_y) column_sum += pixel[(last_y - first_y) * image.stride] * rows.compute_overlap(row, last_y);
    KCP_NO_UNROLL
    for (int y = first_y + 1; y < last_y; y += kRowsPerLoad) {
      int values[kRowsPerLoad];
#pragma unroll
      for (int i = 0; i < kRowsPerLoad; ++i) values[i] = y + i < last_y ? *(pixel += image.stride) : 0;
#pragma unroll
      for (const int value : values) column_sum += value * rows.cell_count;
    }
    sum += int64_t{column_sum} * columns.compute_overlap(column, x);
  }
  return warp_reduce_sum(sum);
}

// Writes the rotated box of each RoI to batch.output. Launch it with one block per RoI.
template <int kThreads, int kRowsPerLoad>
__global__ void __launch_bounds__(kThreads) kcpnet_hulls(Batch batch) {
  RotatedBoxKernelState& state = get_shared_memory<RotatedBoxKernelState>();
  const int64_t roi_index = blockIdx.x;
  const int thread_index = static_cast<int>(threadIdx.x);
  float* rotated_box = batch.output + roi_index * kRotatedBoxColumns;
  const Roi roi = locate_roi(batch, roi_index);
  if (roi.target.empty()) {
    if (thread_index == 0) write_invalid_rotated_box(rotated_box);
    return;
  }
  const RotatedBoxEstimator estimator(roi, batch.rois + kRoiColumns * roi_index);
  const int column = thread_index % kGridSize, row = thread_index / kGridSize;
  if (has_large_cells(roi.context)) {
    KCP_NO_UNROLL
    for (int cell = get_warp_index(); cell < estimator.rows.cell_count * kGridSize; cell += get_warp_count()) {
      const int64_t sum = sum_cell_in_warp<kRowsPerLoad>(roi.image, estimator, cell % kGridSize, cell / kGridSize);
      if (get_lane_index() == 0) state.cells[cell / kGridSize][cell % kGridSize] = sum;
    }
  } else if (column < estimator.columns.cell_count && row < estimator.rows.cell_count) {
    state.cells[row][column] = sum_cell(roi.image, estimator, column, row);
  }
  if (thread_index < estimator.columns.cell_count) {
    state.squared_dx[thread_index] = estimator.compute_squared_dx(thread_index);
  }
  __syncthreads();
  if (get_warp_index() > 0) return;

  if (thread_index > 0 && thread_index + 1 < estimator.rows.cell_count) {
    state.row_tensors[thread_index] = estimator.compute_row_tensor(state.cells, state.squared_dx, thread_index);
  }
  __syncwarp();
  if (thread_index > 0) return;

  StructureTensor tensor{};
  for (int i = 1; i + 1 < estimator.rows.cell_count; ++i) tensor.add(state.row_tensors[i]);
  estimator.write_rotated_box(tensor, rotated_box);
}

// Calls launch(kernel, launch_config, batch) with the block size that suits the shapes in `batch`.
template <class Launcher>
void launch_rotated_box_kernel(const Batch& batch, Launcher launch) {
  const int roi_count = static_cast<int>(batch.roi_count);
  if (roi_count <= kMaxRoisForLargeBlocks && has_large_cells({0, 0, batch.width, batch.height})) {
    launch(kcpnet_hulls<kMaxRotatedBoxThreads, 16>, LaunchConfig{roi_count, kMaxRotatedBoxThreads, false}, batch);
  } else {
    launch(kcpnet_hulls<kMinRotatedBoxThreads, 8>, LaunchConfig{roi_count, kMinRotatedBoxThreads, false}, batch);
  }
}

}  // namespace kcpnet::cuda
