// Estimates a ship's rotated box from its axis-aligned box and the pixels in and around it.
//
// The ellipses inscribed in a box have one free parameter, the slant: the correlation of x and y over the ellipse.
// The structure tensor of the image gives the slant for bright and dark ships alike, and a quay or a wake, which is
// parallel to the ship, does not bias it.
#pragma once

#include "common.h"

namespace kcpnet {

constexpr int kRotatedBoxColumns = 5;
// The context is averaged into at most this many cells per side, which suppresses speckle.
constexpr int kGridSize = 12;
// Gradients have zero weight beyond this squared distance from the box center, in half sides of the box.
constexpr double kMaxSquaredRadius = 1.5;
// In a square box, this slant gives an aspect ratio of 8.
constexpr double kMaxSlant = 0.97;
// The slant is rounded to multiples of 1 / kSlantSteps, so a symmetric target is exactly axis-aligned.
constexpr double kSlantSteps = 65536;

// One axis of the context, divided into equal cells. Indices are relative to the context.
struct GridAxis {
  int pixel_count, cell_count;

  KCP_HOST_DEVICE explicit GridAxis(int side) : pixel_count(side), cell_count(min(side, kGridSize)) {}

  // Return the range of pixels that overlap `cell`. The end is exclusive.
  KCP_HOST_DEVICE int get_begin_pixel(int cell) const { return cell * pixel_count / cell_count; }
  KCP_HOST_DEVICE int get_end_pixel(int cell) const { return ceil_div((cell + 1) * pixel_count, cell_count); }

  // Returns the overlap of `cell` and `pixel` in units of 1 / cell_count pixels, which makes it an integer.
  KCP_HOST_DEVICE int compute_overlap(int cell, int pixel) const {
    return min((cell + 1) * pixel_count, (pixel + 1) * cell_count) - max(cell * pixel_count, pixel * cell_count);
  }

  // Returns the center of `cell` in pixels.
  KCP_HOST_DEVICE double get_center(int cell) const { return (cell + 0.5) * pixel_count / cell_count; }
};

// The sum of each cell's pixels, weighted by their overlap along both axes. Indexed by row, then column.
using CellSums = int64_t[kGridSize][kGridSize];

// Weighted sums of the products of the gradient components.
struct StructureTensor {
  double xx, xy, yy;

  KCP_HOST_DEVICE void add(const StructureTensor& other) {
    xx += other.xx;
    xy += other.xy;
    yy += other.yy;
  }
};

// The extent of the box along one axis in pixels, clipped to the image but not rounded.
struct Extent {
  double center, size;

  KCP_HOST_DEVICE Extent(double low, double high, int begin_pixel, int end_pixel) {
    low = max<double>(low, begin_pixel);
    high = min<double>(high, end_pixel);
    center = (low + high) / 2;
    size = high - low;
  }

  // Returns the squared distance of `coordinate` from the center, in units of size / 2.
  KCP_HOST_DEVICE double compute_squared_distance(double coordinate) const {
    const double distance = 2 * (coordinate - center) / size;
    return distance * distance;
  }
};

// Fills the (kRotatedBoxColumns,) `rotated_box` of an invalid RoI with NaN.
KCP_HOST_DEVICE void write_invalid_rotated_box(float* rotated_box) {
  for (int column = 0; column < kRotatedBoxColumns; ++column) rotated_box[column] = NAN;
}

// Computes the rotated box of one RoI from its cell sums. All backends accumulate the structure tensor within each row
// and then over the rows, so their floating-point results are identical.
struct RotatedBoxEstimator {
  Rect context;
  GridAxis columns, rows;
  Extent x, y;

  // `box` is the RoI's row of Batch::rois. The target must not be empty.
  KCP_HOST_DEVICE RotatedBoxEstimator(const Roi& roi, const float* box)
      : context(roi.context),
        columns(context.width()),
        rows(context.height()),
        x(box[1], box[3], roi.target.x0, roi.target.x1),
        y(box[2], box[4], roi.target.y0, roi.target.y1) {}

  // Returns the squared horizontal distance of a column of cells from the box center, in half widths of the box.
  KCP_HOST_DEVICE double compute_squared_dx(int column) const {
    return x.compute_squared_distance(context.x0 + columns.get_center(column));
  }

  // Returns the structure tensor of the Scharr gradients at the interior cells of one row.
  //   squared_dx: (columns.cell_count,) the result of compute_squared_dx() for each column.
  //   row: neither the first nor the last.
  KCP_HOST_DEVICE StructureTensor compute_row_tensor(const CellSums& cells, const double* squared_dx, int row) const {
    const int64_t *above = cells[row - 1], *current = cells[row], *below = cells[row + 1];
    const double max_weight = kMaxSquaredRadius - y.compute_squared_distance(context.y0 + rows.get_center(row));
    StructureTensor tensor{};
    KCP_NO_UNROLL
    for (int left = 0, middle = 1, right = 2; right < columns.cell_count; ++left, ++middle, ++right) {
      const double weight = max(max_weight - squared_dx[middle], 0.0);
      const int64_t diagonal = below[right] - above[left], antidiagonal = above[right] - below[left];
      const auto gx = static_cast<double>(3 * (diagonal + antidiagonal) + 10 * (current[right] - current[left]));
      const auto gy = static_cast<double>(3 * (diagonal - antidiagonal) + 10 * (below[middle] - above[middle]));
      tensor.add({weight * gx * gx, weight * gx * gy, weight * gy * gy});
    }
    return tensor;
  }

  // Writes center x, center y, length and beam in pixels, and the counterclockwise angle in degrees in [−90, 90).
  KCP_HOST_DEVICE void write_rotated_box(const StructureTensor& tensor, float* rotated_box) const {
    const double norm = sqrt(tensor.xx * tensor.yy);
    const double correlation = norm > 0 ? clamp(-tensor.xy / norm, -kMaxSlant, kMaxSlant) : 0;
    const double slant = rint(correlation * kSlantSteps) / kSlantSteps;

    // The length and beam are the axes of the ellipse: the square roots of the eigenvalues of [[xx, xy], [xy, yy]].
    const double xx = x.size * x.size, yy = y.size * y.size, xy = slant * x.size * y.size;
    const double half_difference = (xx - yy) / 2;
    const double length = sqrt((xx + yy) / 2 + sqrt(half_difference * half_difference + xy * xy));
    const double beam = min(x.size * y.size * sqrt(1 - slant * slant) / length, length);
    const auto angle = static_cast<float>(atan2(0 - xy, half_difference) * (90 / 3.14159265358979323846));
    rotated_box[0] = static_cast<float>(x.center);
    rotated_box[1] = static_cast<float>(y.center);
    rotated_box[2] = static_cast<float>(length);
    rotated_box[3] = static_cast<float>(beam);
    rotated_box[4] = angle < 90 ? angle : -90;
  }
};

}  // namespace kcpnet
