// The convex hull of a connected component, by the monotone chain algorithm: down the left side and up the right.
#pragma once

#include "../features/geometry.h"

namespace kcpnet::cpu {

// Computes one side of the convex hull, and returns its vertex count.
//   row_bounds: (row_count,) as for get_contour_point().
//   vertices: the output, with a capacity of row_count + 1.
template <bool kRightSide>
int compute_monotone_chain(const int* row_bounds, int row_count, Point* vertices) {
  const auto get_point = [&](int step) { return get_contour_point<kRightSide>(row_bounds, row_count, step); };

  // A branchless first pass removes most points, since they are not convex relative to their immediate neighbors.
  Point previous = get_point(0), current = get_point(1);
  vertices[0] = previous;
  int candidate_count = 1;
  for (int step = 2; step <= row_count; ++step) {
    const Point next = get_point(step);
    vertices[candidate_count] = current;
    candidate_count += is_convex_vertex(previous, current, next);
    previous = current;
    current = next;
  }
  vertices[candidate_count++] = current;

  int vertex_count = 2;
  for (int i = 2; i < candidate_count; ++i) {
    const Point next = vertices[i];
    while (vertex_count > 1 && !is_convex_vertex(vertices[vertex_count - 2], vertices[vertex_count - 1], next)) {
      --vertex_count;
    }
    vertices[vertex_count++] = next;
  }
  return vertex_count;
}

// Computes the convex hull, and returns its vertex count.
//   row_begins, row_ends: (row_count,) each row's first column, and its last column plus one.
//   vertices: the output, with a capacity of 2·(row_count + 1).
inline int compute_convex_hull(const int* row_begins, const int* row_ends, int row_count, Point* vertices) {
  const int left_count = compute_monotone_chain<false>(row_begins, row_count, vertices);
  return left_count + compute_monotone_chain<true>(row_ends, row_count, vertices + left_count);
}

}  // namespace kcpnet::cpu
