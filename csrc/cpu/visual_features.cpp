// Splits a batch into tasks, and runs them on OpenMP threads with the selected code path.
#include "visual_features.h"

#include <atomic>
#include <new>
#include <stdexcept>

#include "crop_features.h"
#include "hog_sweep.h"

#ifdef __x86_64__
#include "avx2_ops.h"
#endif

namespace kcpnet::cpu {
namespace {

// RoIs can share a HOG sweep if their contexts start in the same tile of this side in pixels.
constexpr int kTileSize = 512;
// The prefix queries of this many RoIs fit in the L2 cache.
constexpr int kMaxRoisPerSweep = 256;
constexpr int kPixelsPerCropTask = 8192;
// The fixed cost of a RoI, as an equivalent number of pixels.
constexpr int kRoiOverheadPixels = 256;
// From this total target area, even the two tasks of a single RoI amortize the wake-up of a thread.
constexpr int kMinParallelPixels = 256 * 256;

// A range of TaskQueue::roi_indices, for which either HOG or all other families are computed.
struct Task {
  int64_t begin;
  int roi_count;
  bool is_hog;
};

struct TaskQueue {
  std::vector<int64_t> roi_indices;  // The valid RoIs, sorted by location.
  std::vector<Task> tasks;           // The longer HOG tasks come first.
  int64_t total_target_area = 0;
  std::atomic<size_t> next_task{0};
};

// Fills `queue` with the tasks of the valid RoIs, and writes zeros for the invalid ones.
void create_tasks(const Batch& batch, int thread_count, TaskQueue& queue) {
  struct Entry {
    uint64_t sort_key;  // The image, the tile row, the tile column, then the pixel row within the tile.
    uint32_t roi_index;
    int target_area;
  };
  std::vector<Entry> entries;
  entries.reserve(batch.roi_count);
  for (int64_t i = 0; i < batch.roi_count; ++i) {
    const Roi roi = locate_roi(batch, i);
    if (roi.target.empty()) {
      std::fill_n(batch.output + i * kFeatureCount, kFeatureCount, 0.0f);
      continue;
    }
    constexpr int kTilesPerSide = kMaxSide / kTileSize + 1;
    const auto image_index = static_cast<uint64_t>(batch.rois[kRoiColumns * i]);
    const uint64_t tile_index =
        (image_index * kTilesPerSide + roi.context.y0 / kTileSize) * kTilesPerSide + roi.context.x0 / kTileSize;
    entries.push_back(
        {tile_index * kTileSize + roi.context.y0 % kTileSize, static_cast<uint32_t>(i), roi.target.area()});
  }
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return a.sort_key < b.sort_key; });
  const auto roi_count = static_cast<int64_t>(entries.size());
  queue.roi_indices.reserve(roi_count);
  for (const Entry& entry : entries) {
    queue.roi_indices.push_back(entry.roi_index);
    queue.total_target_area += entry.target_area;
  }

  // HOG is less than half of the work, so its tasks need to occupy only half of the threads.
  const int64_t rois_per_sweep = clamp<int64_t>(2 * roi_count / thread_count, 1, kMaxRoisPerSweep);
  for (int64_t begin = 0, end; batch.family_mask & kHog && begin < roi_count; begin = end) {
    const int64_t max_end = min(begin + rois_per_sweep, roi_count);
    end = begin + 1;
    while (end < max_end && entries[end].sort_key / kTileSize == entries[begin].sort_key / kTileSize) ++end;
    queue.tasks.push_back({begin, static_cast<int>(end - begin), true});
  }
  for (int64_t begin = 0, end; batch.family_mask & ~kHog && begin < roi_count; begin = end) {
    int pixel_count = 0;
    for (end = begin; end < roi_count && pixel_count < kPixelsPerCropTask; ++end) {
      pixel_count += entries[end].target_area + kRoiOverheadPixels;
    }
    queue.tasks.push_back({begin, static_cast<int>(end - begin), false});
  }
}

// RoIs are processed in order of location, so in a large batch their input and output rows are cache misses.
void prefetch_roi(const Batch& batch, int64_t roi_index) {
  __builtin_prefetch(batch.rois + kRoiColumns * roi_index);
  for (int column = 0; column < kFeatureCount + 12; column += 16) {
    __builtin_prefetch(batch.output + roi_index * kFeatureCount + min(column, kFeatureCount - 1), 1);
  }
}

// Runs tasks on the calling thread until the queue is empty.
template <class Ops>
void run_tasks(const Batch& batch, TaskQueue& queue) {
  HogSweep<Ops> hog_sweep;
  CropFeatures<Ops> crop_features;
  for (size_t index; (index = queue.next_task.fetch_add(1, std::memory_order_relaxed)) < queue.tasks.size();) {
    const Task task = queue.tasks[index];
    const int64_t* roi_indices = queue.roi_indices.data() + task.begin;
    for (int i = 0; i < task.roi_count; ++i) prefetch_roi(batch, roi_indices[i]);
    if (task.is_hog) {
      hog_sweep.compute(batch, roi_indices, task.roi_count);
      continue;
    }
    for (int i = 0; i < task.roi_count; ++i) {
      crop_features.compute(locate_roi(batch, roi_indices[i]), batch.family_mask,
                            batch.output + roi_indices[i] * kFeatureCount);
    }
  }
}

#ifdef __x86_64__
// `flatten` inlines the shared code, so that it is compiled for AVX2 in this function and nowhere else.
KCP_AVX2 __attribute__((flatten)) void run_tasks_avx2(const Batch& batch, TaskQueue& queue) {
  run_tasks<Avx2Ops>(batch, queue);
}
#endif

struct CodePath {
  std::string name;
  void (*run_tasks)(const Batch&, TaskQueue&);
};

const std::vector<CodePath>& get_code_paths() {
  static const std::vector<CodePath> code_paths = [] {
    std::vector<CodePath> supported;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) supported.push_back({"avx2", run_tasks_avx2});
#endif
    supported.push_back({"portable", run_tasks<PortableOps>});
    return supported;
  }();
  return code_paths;
}

}  // namespace

std::vector<std::string> get_code_path_names() {
  std::vector<std::string> names;
  for (const CodePath& code_path : get_code_paths()) names.push_back(code_path.name);
  return names;
}

void compute_features(const Batch& batch, int thread_count, const std::string& code_path_name) {
  const auto code_path = std::find_if(get_code_paths().begin(), get_code_paths().end(),
                                      [&](const CodePath& candidate) { return candidate.name == code_path_name; });
  if (code_path == get_code_paths().end()) {
    throw std::invalid_argument("this processor does not support the code path " + code_path_name);
  }
  TaskQueue queue;
  create_tasks(batch, thread_count, queue);

  // Resizing the OpenMP thread team is slow, so the region runs either on PyTorch's thread count or on one thread.
  [[maybe_unused]] const bool is_parallel =
      thread_count > 1 && (queue.tasks.size() > 2 || queue.total_target_area >= kMinParallelPixels);
  // An exception must not propagate out of a parallel region.
  std::atomic<bool> is_out_of_memory{false};
#pragma omp parallel num_threads(thread_count) if (is_parallel)
  try {
    code_path->run_tasks(batch, queue);
  } catch (const std::bad_alloc&) {
    is_out_of_memory = true;
  }
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace kcpnet::cpu
