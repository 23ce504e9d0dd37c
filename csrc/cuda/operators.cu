// Launches the kernels through the CUDA runtime.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "launch_plan.cuh"
#include "operators.h"
#include "rotated_box_kernel.cuh"

namespace kcpnet::cuda {
namespace {

void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("kcpnet's CUDA kernel cannot run: ") + cudaGetErrorString(status) + ".";
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorCallRequiresNewerDriver) {
    message += " The NVIDIA driver is older than CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
               std::to_string(CUDART_VERSION % 1000 / 10) +
               ", which built the extension. Update the driver, or set CUDA_HOME to an older toolkit and run"
               " `pip install -e .` again.";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += " Add this GPU to TORCH_CUDA_ARCH_LIST and run `pip install -e .` again.";
  }
  throw std::runtime_error(message);
}

// Returns the number of blocks of kcpnet_team_rois that can be co-resident on `device`.
int get_max_resident_blocks(int device) {
  int multiprocessor_count = 0, blocks_per_multiprocessor = 0;
  check_status(cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, device));
  check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_multiprocessor, kcpnet_team_rois,
                                                             kTeamKernelThreads, 0));
  return multiprocessor_count * blocks_per_multiprocessor;
}

template <class Kernel, class... Arguments>
void launch_kernel(void* stream, Kernel kernel, LaunchConfig config, Arguments... arguments) {
  void* argument_pointers[] = {&arguments...};
  const auto* function = reinterpret_cast<const void*>(kernel);  // Older toolkits do not accept a function pointer.
  const dim3 grid(config.block_count), block(config.threads_per_block);
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_status(config.is_cooperative
                   ? cudaLaunchCooperativeKernel(function, grid, block, argument_pointers, 0, cuda_stream)
                   : cudaLaunchKernel(function, grid, block, argument_pointers, 0, cuda_stream));
}

}  // namespace

int64_t get_workspace_size(const Batch& batch) { return LaunchPlan(batch).workspace_size(); }

void compute_features(const Batch& batch, uint32_t* workspace, int device, void* stream) {
  check_status(cudaSetDevice(device));
  const LaunchPlan plan(batch);
  plan.launch_kernels(plan.make_workspace(workspace), get_max_resident_blocks(device),
                      [&](auto... arguments) { launch_kernel(stream, arguments...); });
}

void estimate_rotated_boxes(const Batch& batch, int device, void* stream) {
  check_status(cudaSetDevice(device));
  launch_rotated_box_kernel(batch, [&](auto... arguments) { launch_kernel(stream, arguments...); });
}

}  // namespace kcpnet::cuda
