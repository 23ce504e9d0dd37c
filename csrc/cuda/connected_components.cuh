// The geometry features: connected-component labeling by a lock-free union-find over runs of foreground pixels.
//
// Rows are processed in bands of two. Pixels in adjacent columns of a band are always 8-connected, so a run is a range
// of columns with foreground in either row. This halves the number of runs, their memory and the depth of their trees.
#pragma once

#include "convex_hull.cuh"
#include "team.cuh"

namespace kcpnet::cuda {

constexpr int kMaxRunsPerWord = kWarpSize / 2;  // Two runs cannot start in adjacent columns.
constexpr int kThreadsPerWord = 2;
constexpr uint32_t kRootFlag = 1u << 31;

// 32 columns of a band.
struct Word {
  uint32_t top, bottom;  // The foreground bits of both rows.
  // For each run, the label of an earlier run of its component or, for a root, kRootFlag plus the area counted so far.
  uint32_t parents[kMaxRunsPerWord];
  uint32_t padding;  // An odd size makes adjacent words start in different shared memory banks.
};

// A run within one word.
struct Run {
  uint32_t label;        // y·2¹⁶ + x / 2 of its first pixel, so that labels are in raster order.
  uint32_t top, bottom;  // Its foreground bits in both rows.
};

struct LabelingResult {
  unsigned long long largest_key;  // The maximum of make_component_key().
  int component_count;
  int last_row;  // The last row of the largest component.
};

// Returns the number of 32-bit integers needed to label a target of `width` × `height` pixels. They hold the words, the
// bounds of each row and the convex hull.
KCP_HOST_DEVICE int get_labeling_scratch_size(int width, int height) {
  return ceil_div(width, kWarpSize) * ceil_div(height, 2) * static_cast<int>(sizeof(Word) / 4) + 4 * height + 2;
}

// A disjoint-set forest over the runs of a target. A `column` is an index of words, not of pixels.
struct UnionFind {
  Word* words;  // (band_count, column_count)
  int column_count, band_count;

  __device__ Word& get_word(int column, int band) const { return words[band * column_count + column]; }

  // Returns the address of a run's entry in Word::parents.
  __device__ uint32_t* get_parent(uint32_t label) const {
    return get_word(label % (1 << 16) / kMaxRunsPerWord, label >> 17).parents + label % kMaxRunsPerWord;
  }

  // Calls visit(run) for each run of a word that intersects `mask`, which must be a subset of the word's foreground.
  template <class Visitor>
  __device__ void for_each_run_in_word(int column, int band, uint32_t mask, Visitor visit) const {
    const uint32_t top = get_word(column, band).top, bottom = get_word(column, band).bottom, foreground = top | bottom;
    while (mask) {
      const int start = kWarpSize - __clz(static_cast<int>(~foreground & ((mask & -mask) - 1)));
      const uint32_t remaining = foreground >> start << start, run_bits = remaining & ~(remaining + (1u << start));
      const int y = 2 * band + !(top & run_bits);
      const int x = column * kWarpSize + (top & run_bits ? __ffs(static_cast<int>(top & run_bits)) - 1 : start);
      visit(Run{static_cast<uint32_t>(y << 16 | x / 2), top & run_bits, bottom & run_bits});
      mask &= ~run_bits;
    }
  }

  // Calls visit(column, band, run) once for each run, distributed over the threads of `team`.
  template <class Visitor>
  __device__ void for_each_run(const Team& team, Visitor visit) const {
    constexpr int kBitsPerThread = kWarpSize / kThreadsPerWord;
    const uint32_t thread_mask = ~0u >> (kWarpSize - kBitsPerThread) << threadIdx.x % kThreadsPerWord * kBitsPerThread;
    for_each_strided(column_count, band_count, team.thread_rank() / kThreadsPerWord,
                     team.thread_count() / kThreadsPerWord, [&](int column, int band) {
                       const uint32_t foreground = get_word(column, band).top | get_word(column, band).bottom;
                       const uint32_t run_starts = foreground & ~(foreground << 1);
                       for_each_run_in_word(column, band, run_starts & thread_mask,
                                            [&](const Run& run) { visit(column, band, run); });
                     });
  }

  // Returns the root of a run, with path splitting. Parents only decrease, so concurrent atomicMin calls are safe.
  __device__ uint32_t find_root(uint32_t label) const {
    for (uint32_t parent = atomic_load(get_parent(label)); parent < kRootFlag;) {
      const uint32_t grandparent = atomic_load(get_parent(parent));
      if (grandparent < kRootFlag) atomicMin(get_parent(label), grandparent);
      label = parent;
      parent = grandparent;
    }
    return label;
  }

  // Merges the sets of the runs with labels `a` and `b`.
  __device__ void merge_sets(uint32_t a, uint32_t b) const {
    while ((a = find_root(a)) != (b = find_root(b))) {
      const uint32_t earlier = min(a, b), later = max(a, b);
      a = earlier;
      b = atomicMin(get_parent(later), earlier);
      // If `later` was not a root, another thread linked it first, and its previous parent must be merged too.
      if (b >= kRootFlag) return;
    }
  }

  // Merges `run` with the adjacent runs in the three words above it and in the word to its left.
  __device__ void merge_with_neighbors(int column, int band, const Run& run) const {
    const auto merge_with = [&](int other_column, int other_band, uint32_t mask) {
      for_each_run_in_word(other_column, other_band, mask,
                           [&](const Run& other) { merge_sets(run.label, other.label); });
    };
    constexpr uint32_t kFirstBit = 1, kLastBit = 1u << 31;
    if (band > 0) {
      const Word* above = &get_word(column, band - 1);
      merge_with(column, band - 1, above->bottom & (run.top | run.top << 1 | run.top >> 1));
      // A diagonal neighbor is redundant if the pixel directly above is foreground, since the two are connected.
      const uint32_t uncovered = run.top & ~above->bottom;
      if (column > 0 && uncovered & kFirstBit) merge_with(column - 1, band - 1, above[-1].bottom & kLastBit);
      if (column + 1 < column_count && uncovered & kLastBit) {
        merge_with(column + 1, band - 1, above[1].bottom & kFirstBit);
      }
    }
    if (column > 0 && (run.top | run.bottom) & kFirstBit) {
      const Word& left = get_word(column - 1, band);
      merge_with(column - 1, band, (left.top | left.bottom) & kLastBit);
    }
  }
};

// Binarizes the target at `threshold`, one word per warp, and makes every run a root.
__device__ inline void initialize_runs(const Team& team, const Roi& roi, int threshold, const UnionFind& runs) {
  const auto initialize_word = [&](int column, int band) {
    const int x = roi.target.x0 + column * kWarpSize + get_lane_index(), y = roi.target.y0 + 2 * band;
    const int top_pixel = x < roi.target.x1 ? *roi.image.at(x, y) : 0;
    const int bottom_pixel = x < roi.target.x1 && y + 1 < roi.target.y1 ? *roi.image.at(x, y + 1) : 0;
    const uint32_t top = __ballot_sync(kFullMask, top_pixel > threshold);
    const uint32_t bottom = __ballot_sync(kFullMask, bottom_pixel > threshold);
    Word& word = runs.get_word(column, band);
    if (get_lane_index() == 0) {
      word.top = top;
      word.bottom = bottom;
    }
    if (get_lane_index() < kMaxRunsPerWord) word.parents[get_lane_index()] = kRootFlag;
  };
  for_each_strided(runs.column_count, runs.band_count, team.thread_rank() / kWarpSize,
                   team.block_count * get_warp_count(), initialize_word);
}

// Writes the geometry features to the RoI's (kFeatureCount,) `features`. All threads of the team must call it.
//   threshold: the highest gray level of the background. The target must have foreground.
//   scratch: get_labeling_scratch_size() integers, shared by the team.
//   result: uninitialized memory, shared by the team.
__device__ inline void compute_geometry(const Team& team, const Roi& roi, int threshold, uint32_t* scratch,
                                        LabelingResult& result, float* features) {
  const int height = roi.target.height();
  const UnionFind runs{reinterpret_cast<Word*>(scratch), ceil_div(roi.target.width(), kWarpSize), ceil_div(height, 2)};
  int* row_begins = reinterpret_cast<int*>(runs.words + runs.column_count * runs.band_count);
  int* row_ends = row_begins + height;

  initialize_runs(team, roi, threshold, runs);
  KCP_NO_UNROLL
  for (int y = team.thread_rank(); y < height; y += team.thread_count()) {
    row_begins[y] = kMaxSide;
    row_ends[y] = 0;
  }
  if (team.thread_rank() == 0) result = {};
  sync_team(team);

  runs.for_each_run(team, [&](int column, int band, const Run& run) { runs.merge_with_neighbors(column, band, run); });
  sync_team(team);

  // Find the largest component. The last atomicAdd on each root observes the component's full area.
  int component_count = 0;
  uint64_t largest_key = 0;
  runs.for_each_run(team, [&](int, int, const Run& run) {
    const uint32_t root = runs.find_root(run.label), run_area = __popc(run.top) + __popc(run.bottom);
    component_count += root == run.label;
    const uint32_t area = atomicAdd(runs.get_parent(root), run_area) + run_area - kRootFlag;
    largest_key = max(largest_key, make_component_key(area, root));
  });
  largest_key = warp_reduce_max(largest_key);
  component_count = static_cast<int>(warp_reduce_sum(static_cast<uint32_t>(component_count)));
  if (get_lane_index() == 0 && largest_key) {
    atomicMax(&result.largest_key, static_cast<unsigned long long>(largest_key));
    atomicAdd(&result.component_count, component_count);
  }
  sync_team(team);

  // Find the bounds of each of its rows.
  const uint32_t largest_root = get_component_root(result.largest_key);
  int last_row = 0;
  runs.for_each_run(team, [&](int column, int band, const Run& run) {
    if (runs.find_root(run.label) != largest_root) return;
    const auto update_row_bounds = [&](int y, uint32_t bits) {
      if (!bits) return;
      atomicMin(row_begins + y, column * kWarpSize + __ffs(static_cast<int>(bits)) - 1);
      atomicMax(row_ends + y, (column + 1) * kWarpSize - __clz(static_cast<int>(bits)));
      last_row = max(last_row, y);
    };
    update_row_bounds(2 * band, run.top);
    update_row_bounds(2 * band + 1, run.bottom);
  });
  if (last_row) atomicMax(&result.last_row, last_row);
  sync_team(team);

  if (team.thread_rank() >= kWarpSize) return;
  const int first_row = static_cast<int>(largest_root >> 16);
  auto* convex_hull = reinterpret_cast<Point*>(row_ends + height);
  const int vertex_count =
      compute_convex_hull(row_begins + first_row, row_ends + first_row, result.last_row + 1 - first_row, convex_hull);
  const EdgeRectangle rectangle = find_min_area_rectangle(convex_hull, vertex_count);
  if (get_lane_index() == 0) {
    write_geometry(rectangle, get_component_area(result.largest_key), result.component_count, features);
  }
}

}  // namespace kcpnet::cuda
