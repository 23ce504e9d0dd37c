// The feature kernels. The host cannot read the RoIs without a synchronization, so the device dispatches them by size.
//
// kcpnet_small_rois runs one small block per RoI. It processes the small RoIs, and queues the others. Most of a small
// RoI's time is spent in steps that use one warp, so the throughput depends on the number of resident blocks.
// kcpnet_block_rois runs one full block per queued RoI. It processes the RoIs that fit in shared memory, and queues the
// others again.
// kcpnet_team_rois divides its blocks into as many teams as that queue and the workspace allow, and each team processes
// its queued RoIs sequentially.
#pragma once

#include "connected_components.cuh"
#include "statistics.cuh"

namespace kcpnet::cuda {

// The launch bounds of the kernels. More resident threads or blocks per multiprocessor cause register spills.
constexpr int kSmallKernelThreads = 64;
constexpr int kBlockKernelThreads = 256;
constexpr int kTeamKernelThreads = 256;
#if __CUDA_ARCH__ >= 800
constexpr int kResidentThreads = 1024;  // Per multiprocessor, which leaves 64 registers per thread.
#else
constexpr int kResidentThreads = 512;  // Older GPUs have too little shared memory for more blocks.
#endif
constexpr int kTeamKernelOccupancy = 2;
static_assert(kSmallKernelThreads >= kMinThreadsPerBlock);
// The limits of a RoI that a single block processes. Scratch sizes are in 32-bit integers.
constexpr int kSmallScratchSize = sizeof(BlockSums) / 4;
constexpr int kMaxSmallContextArea = 128 * 128;
constexpr int kBlockScratchSize = 11 * 1024;
constexpr int kMaxBlockContextArea = 384 * 384;
constexpr int kMaxTeams = 1024;
constexpr int kMaxBlocksPerTeam = 256;

struct Counters {
  uint32_t block_queue_length, team_queue_length;
  uint32_t slot_size;  // The maximum of get_slot_size() over the RoIs in the team queue.
  uint32_t barrier_counters[kMaxTeams];
};

// Pointers into the global memory that the kernels of one call share.
struct Workspace {
  Counters* counters;
  uint32_t* gradient_table;  // (kGradientTableSize,)
  uint32_t* block_queue;     // The indices of the RoIs that kcpnet_small_rois leaves, or null if it is not launched.
  uint32_t* team_queue;      // The indices of the RoIs that are too large for one block.
  uint32_t* pool;            // One slot per team. It holds at least one slot of the largest possible size.
  int pool_size;             // In 32-bit integers.
};

// The start of a team's slot in the pool. The labeling scratch memory follows it.
struct SlotHeader {
  PixelSums sums;
  LabelingResult labeling;
};

// Returns the slot size for a target of `width` × `height` pixels, in 32-bit integers. It is a multiple of the
// alignment of SlotHeader.
KCP_HOST_DEVICE int get_slot_size(int width, int height) {
  return static_cast<int>(sizeof(SlotHeader) / 4) + ceil_div(get_labeling_scratch_size(width, height), 4) * 4;
}

KCP_HOST_DEVICE bool can_use_single_block(const Rect& target, const Rect& context) {
  return get_labeling_scratch_size(target.width(), target.height()) <= kBlockScratchSize &&
         context.area() <= kMaxBlockContextArea;
}

KCP_HOST_DEVICE bool can_use_small_block(const Rect& target, const Rect& context) {
  return get_labeling_scratch_size(target.width(), target.height()) <= kSmallScratchSize &&
         context.area() <= kMaxSmallContextArea;
}

// The shared memory of kcpnet_small_rois and kcpnet_block_rois.
template <int kScratchSize>
struct BlockKernelState {
  union {  // Labeling starts after the last use of the sums.
    BlockSums sums;
    uint32_t scratch[kScratchSize];
  };
  Roi roi;
  float* features;  // The RoI's output. In registers, it would cause spills.
  LabelingResult labeling;
  int threshold;
};

// Writes the HOG, GLCM and contrast features, distributed over the warps. All threads of the block must call it.
// Returns Otsu's threshold, or −1 if no geometry features need to be computed.
//   shared_threshold: shared memory through which the threshold is broadcast.
//   features: the RoI's (kFeatureCount,) output.
__device__ inline int compute_histogram_features(const Team& team, const Batch& batch, const Roi& roi,
                                                 const PixelSums& sums, int& shared_threshold, float* features) {
  enum Task { kOtsuTask, kContrastTask, kHogTask, kFirstGlcmTask };
  // Every block of a team needs the threshold, but only one writes the features.
  const int task_count = team.block_rank == 0 ? kFirstGlcmTask + kGlcmDirections : kOtsuTask + 1;
  KCP_NO_UNROLL
  for (int task = get_warp_index(); task < task_count; task += get_warp_count()) {
    if (task == kOtsuTask) {
      const int threshold = batch.family_mask & kGeometry
                                ? compute_otsu_threshold(sums.histograms[kTargetHistogram], roi.target.area())
                                : -1;
      if (get_lane_index() == 0) shared_threshold = threshold;
    } else if (task == kContrastTask) {
      if (batch.family_mask & kContrast) compute_contrast(roi, sums, features);
    } else if (task == kHogTask) {
      if (get_lane_index() == 0 && batch.family_mask & kHog) write_hog(roi, sums.hog, features);
    } else if (batch.family_mask & kGlcm) {
      compute_glcm(sums.histograms[task - kFirstGlcmTask], task - kFirstGlcmTask, features);
    }
  }
  __syncthreads();
  return shared_threshold;
}

// Fills the gradient table and resets the counters. Launch it with kGrayLevels blocks of kGrayLevels threads.
__global__ void kcpnet_prepare(Workspace workspace) {
  const int index = static_cast<int>(blockIdx.x * kGrayLevels + threadIdx.x);
  workspace.gradient_table[index] = compute_gradient_table_entry(index);
  Counters& counters = *workspace.counters;
  if (index < kMaxTeams) counters.barrier_counters[index] = 0;
  if (index == 0) counters.block_queue_length = counters.team_queue_length = counters.slot_size = 0;
}

// Sets state.roi and state.features, and clears the sums and the RoI's features. All threads of the block must call it.
template <class State>
__device__ inline void initialize_roi(const Batch& batch, int64_t roi_index, State& state) {
  float* features = batch.output + roi_index * kFeatureCount;
  if (threadIdx.x == 0) {
    state.roi = locate_roi(batch, roi_index);
    state.features = features;
  }
  KCP_NO_UNROLL
  for (int column = static_cast<int>(threadIdx.x); column < kFeatureCount; column += get_block_size()) {
    features[column] = 0;
  }
  clear_sums(state.sums);
  __syncthreads();
}

// Computes the features of state.roi in shared memory. All threads of the block must call it after initialize_roi().
template <class State>
__device__ inline void compute_roi_in_block(const Batch& batch, const Workspace& workspace, State& state) {
  const Team team{1, 0, nullptr};
  compute_block_sums(team, state.roi, batch.family_mask, workspace.gradient_table, state.sums);
  __syncthreads();
  const int threshold = compute_histogram_features(team, batch, state.roi, state.sums, state.threshold, state.features);
  if (threshold >= 0) compute_geometry(team, state.roi, threshold, state.scratch, state.labeling, state.features);
}

// Computes the features of small RoIs, and queues the others. Launch it with one block per RoI.
__global__ void __launch_bounds__(kSmallKernelThreads, kResidentThreads / kSmallKernelThreads)
    kcpnet_small_rois(Batch batch, Workspace workspace) {
  auto& state = get_shared_memory<BlockKernelState<kSmallScratchSize>>();
  initialize_roi(batch, blockIdx.x, state);
  if (state.roi.target.empty()) return;
  if (can_use_small_block(state.roi.target, state.roi.context)) {
    compute_roi_in_block(batch, workspace, state);
  } else if (threadIdx.x == 0) {
    workspace.block_queue[atomicAdd(&workspace.counters->block_queue_length, 1u)] = blockIdx.x;
  }
}

// Computes the features of the RoIs in the block queue or, without one, of all RoIs. It queues those that are too large
// for a block. Launch it with one block per RoI of the batch.
__global__ void __launch_bounds__(kBlockKernelThreads, kResidentThreads / kBlockKernelThreads)
    kcpnet_block_rois(Batch batch, Workspace workspace) {
  Counters& counters = *workspace.counters;
  if (workspace.block_queue && blockIdx.x >= counters.block_queue_length) return;
  const uint32_t roi_index = workspace.block_queue ? workspace.block_queue[blockIdx.x] : blockIdx.x;
  auto& state = get_shared_memory<BlockKernelState<kBlockScratchSize>>();
  initialize_roi(batch, roi_index, state);
  const Rect& target = state.roi.target;
  if (target.empty()) return;
  if (can_use_single_block(target, state.roi.context)) {
    compute_roi_in_block(batch, workspace, state);
  } else if (threadIdx.x == 0) {
    workspace.team_queue[atomicAdd(&counters.team_queue_length, 1u)] = roi_index;
    atomicMax(&counters.slot_size, static_cast<uint32_t>(get_slot_size(target.width(), target.height())));
  }
}

// The shared memory of kcpnet_team_rois.
struct TeamKernelState {
  BlockSums sums;
  Roi roi;
  int threshold;
};

// Computes the features of the queued RoIs. It requires a cooperative launch of at most kMaxTeams blocks.
__global__ void __launch_bounds__(kTeamKernelThreads, kTeamKernelOccupancy)
    kcpnet_team_rois(Batch batch, Workspace workspace) {
  TeamKernelState& state = get_shared_memory<TeamKernelState>();
  Counters& counters = *workspace.counters;
  const uint32_t queue_length = counters.team_queue_length;
  if (queue_length == 0) return;
  const uint32_t team_count = min(min(queue_length, gridDim.x), workspace.pool_size / counters.slot_size);
  const uint32_t blocks_per_team = min<uint32_t>(gridDim.x / team_count, kMaxBlocksPerTeam);
  const uint32_t team_index = blockIdx.x % team_count;
  const Team team{static_cast<int>(blocks_per_team), static_cast<int>(blockIdx.x / team_count),
                  counters.barrier_counters + team_index};
  if (team.block_rank >= team.block_count) return;
  SlotHeader& slot = *reinterpret_cast<SlotHeader*>(workspace.pool + team_index * counters.slot_size);
  auto* scratch = reinterpret_cast<uint32_t*>(&slot + 1);

  for (uint32_t queue_index = team_index; queue_index < queue_length; queue_index += team_count) {
    const int64_t roi_index = workspace.team_queue[queue_index];
    float* features = batch.output + roi_index * kFeatureCount;
    if (threadIdx.x == 0) state.roi = locate_roi(batch, roi_index);
    clear_sums(state.sums);
    if (team.block_rank == 0) clear_sums(slot.sums);
    sync_team(team);

    compute_block_sums(team, state.roi, batch.family_mask, workspace.gradient_table, state.sums);
    add_to_team_sums(state.sums, slot.sums);
    sync_team(team);

    const int threshold = compute_histogram_features(team, batch, state.roi, slot.sums, state.threshold, features);
    if (threshold >= 0) compute_geometry(team, state.roi, threshold, scratch, slot.labeling, features);
    sync_team(team);
  }
}

}  // namespace kcpnet::cuda
