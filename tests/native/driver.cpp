// Runs one batch through a backend in a standalone process, so that it can be built with sanitizers.
//
// Usage: driver OPERATOR BACKEND < input > output
//   OPERATOR: "features" or "rotated_boxes".
//   BACKEND: "cuda" or the name of a CPU code path.
//   input: int64 image count, height, width and RoI count, float64 beta, int64 image sizes, float32 RoIs, uint8 images.
//   output: one float32 row per RoI.
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#ifdef WITH_CUDA_SHIM
#include "cuda_shim.h"
// The shim must precede all CUDA headers.
#include "cuda/team.cuh"
// This macro lets SKIP_BARRIER select each call of sync_team() in the headers below.
#define sync_team(team) (shim::is_barrier_skipped(__FILE__, __LINE__) ? void() : sync_team(team))
#include "cuda/launch_plan.cuh"
#include "cuda/rotated_box_kernel.cuh"
#else
#include "cpu/rotated_boxes.h"
#include "cpu/visual_features.h"
#endif

namespace {

template <class T>
std::vector<T> read_values(size_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(2);
  return values;
}

// Makes AddressSanitizer report any read of an image's padding.
void poison_padding(const kcpnet::Batch& batch) {
  for (int64_t index = 0; index < batch.image_count; ++index) {
    const int64_t height = batch.image_sizes[2 * index];
    const int64_t width = kcpnet::clamp<int64_t>(batch.image_sizes[2 * index + 1], 0, batch.width);
    for (int y = 0; y < batch.height; ++y) {
      const int64_t valid_width = y < height ? width : 0;
      [[maybe_unused]] const uint8_t* padding =
          batch.images + index * batch.image_stride + y * batch.row_stride + valid_width;
      ASAN_POISON_MEMORY_REGION(padding, batch.width - valid_width);
    }
  }
}

#ifdef WITH_CUDA_SHIM
const auto launch = [](auto kernel, kcpnet::cuda::LaunchConfig config, auto... arguments) {
  shim::launch_kernel(config.block_count, config.threads_per_block, config.is_cooperative,
                      [&] { kernel(arguments...); });
};

int get_environment_integer(const char* name, int default_value) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : default_value;
}

void compute_features(const kcpnet::Batch& batch, const char* /*backend*/) {
  const kcpnet::cuda::LaunchPlan plan(
      batch, get_environment_integer("MAX_POOL_SIZE", kcpnet::cuda::kMaxPoolSize),
      get_environment_integer("MIN_SMALL_KERNEL_ROIS", kcpnet::cuda::kMinSmallKernelRois));
  std::vector<uint32_t> memory(plan.workspace_size(), 0xdeadbeef);
  const kcpnet::cuda::Workspace workspace = plan.make_workspace(memory.data());
  plan.launch_kernels(workspace, shim::kMaxResidentBlocks, launch);
  std::fprintf(stderr, "queue_length=%u\n", workspace.counters->team_queue_length);
}

void estimate_rotated_boxes(const kcpnet::Batch& batch) { kcpnet::cuda::launch_rotated_box_kernel(batch, launch); }
#else
constexpr int kThreadCount = 2;

void compute_features(const kcpnet::Batch& batch, const char* backend) {
  kcpnet::cpu::compute_features(batch, kThreadCount, backend);
}

void estimate_rotated_boxes(const kcpnet::Batch& batch) { kcpnet::cpu::estimate_rotated_boxes(batch, kThreadCount); }
#endif

}  // namespace

int main(int, char** arguments) {
  const bool is_rotated_box_operator = std::string(arguments[1]) == "rotated_boxes";
  const auto shape = read_values<int64_t>(4);
  const int64_t image_count = shape[0], roi_count = shape[3];
  const int height = static_cast<int>(shape[1]), width = static_cast<int>(shape[2]);
  const double beta = read_values<double>(1)[0];
  const auto image_sizes = read_values<int64_t>(2 * image_count);
  const auto rois = read_values<float>(kcpnet::kRoiColumns * roi_count);
  const auto images = read_values<uint8_t>(image_count * height * width);
  const int column_count = is_rotated_box_operator ? kcpnet::kRotatedBoxColumns : kcpnet::kFeatureCount;
  std::vector<float> output(roi_count * column_count, INFINITY);
  const kcpnet::Batch batch{images.data(),
                            image_count,
                            int64_t{height} * width,
                            width,
                            height,
                            width,
                            image_sizes.data(),
                            rois.data(),
                            roi_count,
                            beta,
                            ~0u,
                            output.data()};
  poison_padding(batch);
  if (is_rotated_box_operator) {
    estimate_rotated_boxes(batch);
  } else {
    compute_features(batch, arguments[2]);
  }
  std::fwrite(output.data(), sizeof(float), output.size(), stdout);
}
