// The workspace partition and the launch sequence of the feature kernels. This file does not depend on the CUDA
// runtime, so that the tests can run it on the host.
#pragma once

#include "feature_kernels.cuh"

namespace kcpnet::cuda {

constexpr int kMaxPoolSize = 16 << 20;  // In 32-bit integers: 64 MiB.
// Fewer RoIs are all resident at once in full blocks, which have the lower latency, so kcpnet_small_rois is skipped.
constexpr int kMinSmallKernelRois = 1024;

// All sizes are in 32-bit integers.
class LaunchPlan {
 public:
  // The pool exceeds `max_pool_size` if the slot of a RoI that covers a whole image does.
  explicit LaunchPlan(const Batch& batch, int max_pool_size = kMaxPoolSize,
                      int min_small_kernel_rois = kMinSmallKernelRois)
      : batch_(batch) {
    if (batch.roi_count >= min_small_kernel_rois) block_queue_size_ = batch.roi_count;
    const Rect image{0, 0, batch.width, batch.height};
    if (can_use_single_block(image, image)) return;
    const int64_t max_slot_size = get_slot_size(batch.width, batch.height);
    team_queue_size_ = batch.roi_count;
    pool_size_ = static_cast<int>(max(max_slot_size, min<int64_t>(max_slot_size * batch.roi_count, max_pool_size)));
  }

  int64_t workspace_size() const {
    return kGradientTableSize + pool_size_ + block_queue_size_ + team_queue_size_ + sizeof(Counters) / 4;
  }

  // Partitions `memory`, which must hold workspace_size() integers and be aligned to 16 bytes.
  Workspace make_workspace(uint32_t* memory) const {
    uint32_t *pool = memory + kGradientTableSize, *block_queue = pool + pool_size_;
    uint32_t* team_queue = block_queue + block_queue_size_;
    auto* counters = reinterpret_cast<Counters*>(team_queue + team_queue_size_);
    return {counters, memory, block_queue_size_ ? block_queue : nullptr, team_queue, pool, pool_size_};
  }

  // Calls launch(kernel, launch_config, arguments...) for each kernel in order.
  //   max_resident_blocks: the number of blocks of kcpnet_team_rois that can be co-resident on the device.
  template <class Launcher>
  void launch_kernels(const Workspace& workspace, int max_resident_blocks, Launcher launch) const {
    launch(kcpnet_prepare, LaunchConfig{kGrayLevels, kGrayLevels, false}, workspace);
    const int roi_count = static_cast<int>(batch_.roi_count);
    if (block_queue_size_)
      launch(kcpnet_small_rois, LaunchConfig{roi_count, kSmallKernelThreads, false}, batch_, workspace);
    launch(kcpnet_block_rois, LaunchConfig{roi_count, kBlockKernelThreads, false}, batch_, workspace);
    if (team_queue_size_) {
      launch(kcpnet_team_rois, LaunchConfig{min(max_resident_blocks, kMaxTeams), kTeamKernelThreads, true}, batch_,
             workspace);
    }
  }

 private:
  Batch batch_;
  int64_t block_queue_size_ = 0, team_queue_size_ = 0;
  int pool_size_ = 0;
};

}  // namespace kcpnet::cuda
