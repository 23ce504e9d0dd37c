// The convex hull and the minimum-area rectangle of a connected component. All lanes of one warp call each function.
#pragma once

#include "../features/geometry.h"
#include "warp.cuh"

namespace kcpnet::cuda {

// Removes the (count,) `points` that are not convex relative to their neighbors, by in-place stream compaction.
// Returns the number of remaining points.
__device__ inline int remove_concave_points(Point* points, int count) {
  int output_count = 0;
  KCP_NO_UNROLL
  for (int start = 0; start < count; start += kWarpSize) {
    const int i = min(start + get_lane_index(), count - 1);
    const Point point = points[i];
    // The contour starts and ends at the two corners of the top row, which are always on the convex hull.
    const bool keep = start + get_lane_index() < count &&
                      (i == 0 || i == count - 1 || is_convex_vertex(points[i - 1], point, points[i + 1]));
    const uint32_t keep_mask = __ballot_sync(kFullMask, keep);
    __syncwarp();
    if (keep) points[output_count + __popc(keep_mask & ((1u << get_lane_index()) - 1))] = point;
    __syncwarp();
    output_count += __popc(keep_mask);
  }
  return output_count;
}

// Computes the convex hull, and returns its vertex count.
//   row_begins, row_ends: (row_count,) each row's first column, and its last column plus one.
//   vertices: the output, with a capacity of 2·(row_count + 1).
__device__ inline int compute_convex_hull(const int* row_begins, const int* row_ends, int row_count, Point* vertices) {
  KCP_NO_UNROLL
  for (int step = get_lane_index(); step <= row_count; step += kWarpSize) {
    vertices[step] = get_contour_point<false>(row_begins, row_count, step);
    vertices[row_count + 1 + step] = get_contour_point<true>(row_ends, row_count, step);
  }
  __syncwarp();
  int vertex_count = 2 * (row_count + 1);
  for (int previous_count = 0; vertex_count != previous_count;) {
    previous_count = vertex_count;
    vertex_count = remove_concave_points(vertices, vertex_count);
  }
  return vertex_count;
}

// Returns the minimum-area rectangle of the (vertex_count,) `convex_hull`. The result is valid only in lane 0.
__device__ inline EdgeRectangle find_min_area_rectangle(const Point* convex_hull, int vertex_count) {
  EdgeRectangle smallest = compute_edge_rectangle(convex_hull, vertex_count, min(get_lane_index(), vertex_count - 1));
  for (int edge_index = get_lane_index() + kWarpSize; edge_index < vertex_count; edge_index += kWarpSize) {
    const EdgeRectangle candidate = compute_edge_rectangle(convex_hull, vertex_count, edge_index);
    if (is_smaller(candidate, smallest)) smallest = candidate;
  }
  for (int offset = 1; offset < min(vertex_count, kWarpSize); offset *= 2) {
    const EdgeRectangle candidate{__shfl_xor_sync(kFullMask, smallest.parallel_extent, offset),
                                  __shfl_xor_sync(kFullMask, smallest.normal_extent, offset),
                                  __shfl_xor_sync(kFullMask, smallest.squared_edge_length, offset)};
    if (is_smaller(candidate, smallest)) smallest = candidate;
  }
  return smallest;
}

}  // namespace kcpnet::cuda
