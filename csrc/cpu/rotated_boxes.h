// The CPU backend of the rotated box operator.
#pragma once

#include "../features/rotated_box.h"

namespace kcpnet::cpu {

// Writes (roi_count, kRotatedBoxColumns) rotated boxes to batch.output, on up to `thread_count` OpenMP threads.
// Invalid RoIs get NaN.
void estimate_rotated_boxes(const Batch& batch, int thread_count);

}  // namespace kcpnet::cpu
