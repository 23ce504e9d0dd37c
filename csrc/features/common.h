// Definitions shared by all backends: the input batch, the regions of a RoI and the columns of a feature vector.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>

#ifdef __CUDACC__
#define KCP_HOST_DEVICE __host__ __device__ inline
#else
#define KCP_HOST_DEVICE inline
#endif

// Marks loops whose unrolling would raise the register usage of every GPU thread.
#ifdef __CUDA_ARCH__
#define KCP_NO_UNROLL _Pragma("unroll 1")
#else
#define KCP_NO_UNROLL
#endif

namespace kcpnet {

// The length of a feature vector, and the first column of each feature family.
constexpr int kFeatureCount = 84;
constexpr int kGeometryOffset = 0;
constexpr int kHogOffset = 3;
constexpr int kGlcmOffset = 57;
constexpr int kContrastOffset = 81;

constexpr int kRoiColumns = 5;
constexpr int kGrayLevels = 256;
// The maximum image side in pixels. Convex hull vertices then fit in 16 bits, and their dot products in 32 bits.
constexpr int kMaxSide = 32767;

// The bits of Batch::family_mask. The benchmark times each family separately.
enum FeatureFamily : unsigned { kGeometry = 1, kHog = 2, kGlcm = 4, kContrast = 8 };

// The inputs and the output of one operator call. It owns no memory.
struct Batch {
  const uint8_t* images;  // (image_count, height, width), grayscale. The column stride is 1.
  int64_t image_count;
  int64_t image_stride, row_stride;  // In bytes.
  int height, width;
  const int64_t* image_sizes;  // (image_count, 2) heights and widths without padding, or null.
  const float* rois;           // (roi_count, 5) rows of image index, x0, y0, x1, y1, in pixels.
  int64_t roi_count;
  double beta;           // The ratio of the context's sides to the target's.
  unsigned family_mask;  // The FeatureFamily bits to compute.
  float* output;         // (roi_count, kFeatureCount) or (roi_count, kRotatedBoxColumns).
};

// std::min, std::max and std::clamp cannot be called from device code.
template <class T>
KCP_HOST_DEVICE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KCP_HOST_DEVICE T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
KCP_HOST_DEVICE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

KCP_HOST_DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

KCP_HOST_DEVICE int abs_diff(int a, int b) { return a < b ? b - a : a - b; }

// Returns a·b − c·d with a single rounding.
KCP_HOST_DEVICE double subtract_products(int64_t a, int64_t b, int64_t c, int64_t d) {
  const __int128 value = static_cast<__int128>(a) * b - static_cast<__int128>(c) * d;
  const auto truncated = static_cast<int64_t>(value);
  if (truncated == value) return static_cast<double>(truncated);
  // The magnitude is below 2^85, so the high and the low part are both exact in a double.
  return static_cast<double>(static_cast<int64_t>(value >> 32)) * 4294967296.0 +
         static_cast<double>(truncated & 0xffffffff);
}

// An axis-aligned rectangle of whole pixels.
struct Rect {
  int x0, y0, x1, y1;  // x1 and y1 are exclusive.
  KCP_HOST_DEVICE int width() const { return x1 - x0; }
  KCP_HOST_DEVICE int height() const { return y1 - y0; }
  KCP_HOST_DEVICE int area() const { return width() * height(); }
  KCP_HOST_DEVICE bool empty() const { return x1 <= x0 || y1 <= y0; }
};

// A view of one image of a batch.
struct Image {
  const uint8_t* pixels;
  int64_t stride;  // Bytes per row.
  int width;       // Without padding.
  KCP_HOST_DEVICE const uint8_t* at(int x, int y) const { return pixels + y * stride + x; }
};

// The pixel regions of one RoI. The part of the context outside the target is called the ring.
struct Roi {
  Image image;
  Rect target;   // The box, rounded outward and clipped to the image.
  Rect context;  // The target, scaled by Batch::beta and clipped to the image.
};

KCP_HOST_DEVICE bool is_finite(float value) { return fabsf(value) <= 3.402823466e38f; }

// Returns the regions of row `roi_index` of batch.rois. The target is empty if the box is empty, reversed, not finite
// or outside the image, or if its image index is out of range.
KCP_HOST_DEVICE Roi locate_roi(const Batch& batch, int64_t roi_index) {
  const float* box = batch.rois + kRoiColumns * roi_index;
  Roi roi{};
  if (!(box[0] >= 0 && box[0] < static_cast<double>(batch.image_count))) return roi;
  if (!(is_finite(box[1]) && is_finite(box[2]) && is_finite(box[3]) && is_finite(box[4]))) return roi;
  if (box[3] <= box[1] || box[4] <= box[2]) return roi;

  const auto image_index = static_cast<int64_t>(box[0]);
  int height = batch.height, width = batch.width;
  if (batch.image_sizes) {
    height = static_cast<int>(clamp<int64_t>(batch.image_sizes[2 * image_index], 0, height));
    width = static_cast<int>(clamp<int64_t>(batch.image_sizes[2 * image_index + 1], 0, width));
  }
  const auto clip = [](float value, int limit) {
    return static_cast<int>(clamp(value, 0.0f, static_cast<float>(limit)));
  };
  const auto compute_margin = [&](int side) {
    return static_cast<int>(min(ceil((batch.beta - 1) * side / 2), static_cast<double>(kMaxSide)));
  };
  const Rect target{clip(floorf(box[1]), width), clip(floorf(box[2]), height), clip(ceilf(box[3]), width),
                    clip(ceilf(box[4]), height)};
  if (target.empty()) return roi;
  const int margin_x = compute_margin(target.width()), margin_y = compute_margin(target.height());
  roi.image = {batch.images + image_index * batch.image_stride, batch.row_stride, width};
  roi.target = target;
  roi.context = {max(target.x0 - margin_x, 0), max(target.y0 - margin_y, 0), min(target.x1 + margin_x, width),
                 min(target.y1 + margin_y, height)};
  return roi;
}

}  // namespace kcpnet
