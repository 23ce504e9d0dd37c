// Otsu's criterion, and the minimum-area rectangle of a connected component.
#pragma once

#include "common.h"

namespace kcpnet {

// Returns Otsu's between-class variance, up to a constant factor. `scaled_mean_difference` is the difference of the
// class means times the product of the class sizes.
KCP_HOST_DEVICE double compute_otsu_score(double scaled_mean_difference, int pixel_count, int background_count) {
  return scaled_mean_difference * scaled_mean_difference /
         (static_cast<double>(background_count) * (pixel_count - background_count));
}

// Returns the same score from the pixel counts and gray level sums of the crop and of its background class.
// Requires 0 < background_count < pixel_count.
KCP_HOST_DEVICE double compute_otsu_score(int pixel_count, int64_t sum, int background_count, int64_t background_sum) {
  return compute_otsu_score(subtract_products(sum, background_count, pixel_count, background_sum), pixel_count,
                            background_count);
}

// Returns a key that orders components by area in pixels. On a tie, the component with the lower root has the higher
// key. A component's root is its first run in raster order.
KCP_HOST_DEVICE uint64_t make_component_key(uint32_t area, uint32_t root) {
  return static_cast<uint64_t>(area) << 32 | ~root;
}
KCP_HOST_DEVICE uint32_t get_component_area(uint64_t key) { return static_cast<uint32_t>(key >> 32); }
KCP_HOST_DEVICE uint32_t get_component_root(uint64_t key) { return ~static_cast<uint32_t>(key); }

struct alignas(4) Point {
  int16_t x, y;
};

// Returns whether `b` is a strictly convex vertex of a contour that runs down a component's left side and up its right.
KCP_HOST_DEVICE bool is_convex_vertex(Point a, Point b, Point c) {
  return (b.x - a.x) * (c.y - a.y) < (c.x - a.x) * (b.y - a.y);
}

// Returns the outermost pixel corner of a component, `step` rows down its left side or up its right side.
//   row_bounds: (row_count,) each row's first column or, if kRightSide, its last column plus one.
//   step: from 0 to row_count, inclusive.
template <bool kRightSide>
KCP_HOST_DEVICE Point get_contour_point(const int* row_bounds, int row_count, int step) {
  const int y = kRightSide ? row_count - step : step;
  const int above = row_bounds[max(y - 1, 0)], below = row_bounds[min(y, row_count - 1)];
  return {static_cast<int16_t>(kRightSide ? max(above, below) : min(above, below)), static_cast<int16_t>(y)};
}

// A bounding rectangle with one side on an edge of a convex hull. Its sides in pixels are `parallel_extent` and
// `normal_extent`, each divided by √squared_edge_length.
struct EdgeRectangle {
  int parallel_extent, normal_extent, squared_edge_length;
};

// Returns the bounding rectangle on the edge that starts at vertex `edge_index` of the (vertex_count,) `convex_hull`.
KCP_HOST_DEVICE EdgeRectangle compute_edge_rectangle(const Point* convex_hull, int vertex_count, int edge_index) {
  const Point start = convex_hull[edge_index], end = convex_hull[edge_index + 1 < vertex_count ? edge_index + 1 : 0];
  const int dx = end.x - start.x, dy = end.y - start.y;
  int min_projection = 0, max_projection = 0, normal_extent = 0;
  KCP_NO_UNROLL
  for (int i = 0; i < vertex_count; ++i) {
    const int x = convex_hull[i].x - start.x, y = convex_hull[i].y - start.y;
    min_projection = min(min_projection, x * dx + y * dy);
    max_projection = max(max_projection, x * dx + y * dy);
    normal_extent = max(normal_extent, x * dy - y * dx);
  }
  return {max_projection - min_projection, normal_extent, dx * dx + dy * dy};
}

// Returns whether `a` has a smaller area than `b` or, on a tie, is more elongated. The comparison is exact.
KCP_HOST_DEVICE bool is_smaller(const EdgeRectangle& a, const EdgeRectangle& b) {
  const __int128 area_a = static_cast<__int128>(int64_t{a.parallel_extent} * a.normal_extent) * b.squared_edge_length;
  const __int128 area_b = static_cast<__int128>(int64_t{b.parallel_extent} * b.normal_extent) * a.squared_edge_length;
  if (area_a != area_b) return area_a < area_b;
  return int64_t{min(a.parallel_extent, a.normal_extent)} * max(b.parallel_extent, b.normal_extent) <
         int64_t{min(b.parallel_extent, b.normal_extent)} * max(a.parallel_extent, a.normal_extent);
}

// Writes the rectangularity, aspect ratio and component count to the RoI's (kFeatureCount,) `features`.
//   rectangle, area: the minimum-area rectangle and the pixel count of the largest component.
KCP_HOST_DEVICE void write_geometry(const EdgeRectangle& rectangle, uint32_t area, int component_count,
                                    float* features) {
  const double short_side = min(rectangle.parallel_extent, rectangle.normal_extent);
  const double long_side = max(rectangle.parallel_extent, rectangle.normal_extent);
  features[kGeometryOffset] =
      static_cast<float>(static_cast<double>(area) * rectangle.squared_edge_length / (short_side * long_side));
  features[kGeometryOffset + 1] = static_cast<float>(short_side / long_side);
  features[kGeometryOffset + 2] = static_cast<float>(0.2 * component_count);
}

}  // namespace kcpnet
