// The host interface of the CUDA backend. It compiles without the CUDA headers.
//
// All pointers must be device pointers on the GPU with the index `device`, and `stream` is a cudaStream_t of that GPU.
// The operators enqueue their kernels and return without synchronizing. They throw std::runtime_error on a CUDA error.
#pragma once

#include "../features/common.h"

namespace kcpnet::cuda {

// Returns the workspace size of compute_features() in 32-bit integers. It depends only on the shapes in `batch`.
int64_t get_workspace_size(const Batch& batch);

// Writes (roi_count, kFeatureCount) features to batch.output. Invalid RoIs get zeros.
//   workspace: get_workspace_size(batch) uninitialized integers, aligned to 16 bytes.
void compute_features(const Batch& batch, uint32_t* workspace, int device, void* stream);

// Writes (roi_count, kRotatedBoxColumns) rotated boxes to batch.output. Invalid RoIs get NaN.
void estimate_rotated_boxes(const Batch& batch, int device, void* stream);

}  // namespace kcpnet::cuda
