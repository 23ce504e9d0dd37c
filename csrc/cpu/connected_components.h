// The geometry features: connected-component labeling by union-find over horizontal runs of foreground pixels.
#pragma once

#include <utility>

#include "convex_hull.h"
#include "portable_ops.h"
#include "scratch_buffer.h"

namespace kcpnet::cpu {

// Positions are byte offsets into the packed target, and runs are indexed in raster order.
template <class Ops>
class ConnectedComponents {
 public:
  // Writes the geometry features to the RoI's (kFeatureCount,) `features`.
  //   target: must have at least two gray levels.
  //   histogram: (kGrayLevels,) the target's pixel counts, valid in target.range.
  void compute_geometry(const PackedTarget& target, const uint32_t* histogram, float* features) {
    find_runs(target, compute_otsu_threshold(target, histogram));
    link_runs(target.pitch);

    uint32_t* areas = area_buffer_.reserve(run_count_);
    uint64_t largest_key = 0;
    int component_count = 0;
    for (uint32_t run = 0, previous_total = 0; run < run_count_; ++run) {
      const uint32_t root = parents_[run] = parents_[parents_[run]];
      component_count += root == run;
      areas[run] = 0;
      const uint32_t total = count_foreground_before(run_bounds_[2 * run + 1]);
      areas[root] += total - std::exchange(previous_total, total);
      largest_key = max(largest_key, make_component_key(areas[root], root));
    }
    write_geometry(find_min_area_rectangle(target, get_component_root(largest_key)), get_component_area(largest_key),
                   component_count, features);
  }

 private:
  // Bit masks of 64 positions, with the number of set bits in all previous words.
  struct Word {
    uint64_t transitions;  // Set at the first position of a run, and at the position after its last.
    uint64_t foreground;
    uint32_t previous_transition_count, previous_foreground_count;
  };

  // Consecutive runs of one row that a run in the next row connects.
  struct MergeRange {
    uint32_t begin, end;
  };

  static int compute_otsu_threshold(const PackedTarget& target, const uint32_t* histogram) {
    const auto [low, high] = target.range;
    const int pixel_count = target.width * target.height;
    int background_counts[kGrayLevels];
    double background_sums[kGrayLevels], scores[kGrayLevels];
    int64_t sum = 0;
    for (int value = low, count = 0; value <= high; ++value) {
      count += static_cast<int>(histogram[value]);
      background_counts[value] = count;
      sum += int64_t{histogram[value]} * value;
      background_sums[value] = static_cast<double>(sum);
    }
    if (pixel_count <= 1 << 22) {  // The products are then exact in a double, and the loop vectorizes.
      for (int value = low; value < high; ++value) {
        scores[value] = compute_otsu_score(
            static_cast<double>(sum) * background_counts[value] - pixel_count * background_sums[value], pixel_count,
            background_counts[value]);
      }
    } else {
      for (int value = low; value < high; ++value) {
        scores[value] = compute_otsu_score(pixel_count, sum, background_counts[value],
                                           static_cast<int64_t>(background_sums[value]));
      }
    }
    // Positive doubles have the same order as their bit patterns, and the integer comparison is branchless.
    int threshold = low;
    int64_t max_score_bits = 0;
    for (int value = low; value < high; ++value) {
      int64_t score_bits;
      std::memcpy(&score_bits, scores + value, sizeof score_bits);
      threshold = score_bits > max_score_bits ? value : threshold;
      max_score_bits = max(score_bits, max_score_bits);
    }
    return threshold;
  }

  // Sets words_, run_count_ and run_bounds_ from the pixels above `threshold`.
  void find_runs(const PackedTarget& target, int threshold) {
    const int word_count = target.size / 64;
    words_ = word_buffer_.reserve(word_count + 1);
    uint32_t transition_count = 0, foreground_count = 0;
    uint64_t carry = 0;
    for (int i = 0; i < word_count; ++i) {
      // A run continues over a one-pixel gap with foreground below it, since that pixel connects both sides anyway.
      // This changes no component and no convex hull, and fine texture has far fewer runs.
      const uint64_t foreground = Ops::compute_foreground_bits(target, 64 * i, threshold);
      const uint64_t below = Ops::compute_foreground_bits(target, 64 * i + target.pitch, threshold);
      const uint64_t run_bits = foreground | (foreground << 1 & foreground >> 1 & below);
      words_[i] = {run_bits ^ (run_bits << 1 | carry), foreground, transition_count, foreground_count};
      transition_count += __builtin_popcountll(words_[i].transitions);
      foreground_count += __builtin_popcountll(foreground);
      carry = run_bits >> 63;
    }
    words_[word_count] = {0, 0, transition_count, foreground_count};
    run_count_ = transition_count / 2;
    run_bounds_ = run_bound_buffer_.reserve(transition_count);
    for (int i = 0; i < word_count; ++i) {
      // Fixed-size batches avoid one branch misprediction per word. The next word overwrites the excess entries.
      uint32_t* output = run_bounds_ + words_[i].previous_transition_count;
      uint64_t bits = words_[i].transitions;
      do {
#pragma GCC unroll 12
        for (int k = 0; k < 12; ++k, bits &= bits - 1) *output++ = 64 * i + Ops::count_trailing_zeros(bits);
      } while (bits);
    }
  }

  static uint32_t count_bits_before(uint64_t bits, uint32_t position) {
    return __builtin_popcountll(bits & ((uint64_t{1} << position % 64) - 1));
  }

  uint32_t count_transitions_before(uint32_t position) const {
    const Word& word = words_[position / 64];
    return word.previous_transition_count + count_bits_before(word.transitions, position);
  }

  uint32_t count_foreground_before(uint32_t position) const {
    const Word& word = words_[position / 64];
    return word.previous_foreground_count + count_bits_before(word.foreground, position);
  }

  // Returns the root of `run`, with path compression.
  uint32_t find_root(uint32_t run) {
    uint32_t root = parents_[parents_[run]];
    while (parents_[root] != root) root = parents_[root] = parents_[parents_[root]];
    return parents_[run] = root;
  }

  // Sets the parent of each run to an earlier run of its component. The first run of a component is its own parent.
  void link_runs(uint32_t pitch) {
    uint32_t* parents = parents_ = parent_buffer_.reserve(run_count_);
    MergeRange* merges = merge_buffer_.reserve(run_count_);
    uint32_t run = 0, merge_count = 0;
    for (const uint32_t first_row_end = count_transitions_before(pitch) / 2; run < first_row_end; ++run) {
      parents[run] = run;
    }
    for (const uint32_t run_count = run_count_; run < run_count; ++run) {
      // The transition counts give the adjacent runs of the previous row without a search.
      const uint32_t begin = count_transitions_before(run_bounds_[2 * run] - pitch) / 2;
      const uint32_t end = (count_transitions_before(run_bounds_[2 * run + 1] - pitch + 1) + 1) / 2;
      parents[run] = run;
      parents[run] = parents[begin < end ? begin : run];
      merges[merge_count] = {begin, end};
      merge_count += end > begin + 1;
    }
    for (uint32_t i = 0; i < merge_count; ++i) {
      uint32_t root = find_root(merges[i].begin);
      for (run = merges[i].begin + 1; run < merges[i].end; ++run) {
        const uint32_t other_root = find_root(run);
        parents[max(root, other_root)] = min(root, other_root);
        root = min(root, other_root);
      }
    }
  }

  // Returns the minimum-area rectangle of the component `root`. The parent of every run must be its root.
  EdgeRectangle find_min_area_rectangle(const PackedTarget& target, uint32_t root) {
    // A component's rows are consecutive, and only its first and last run in each row affect the convex hull.
    int *row_begins = row_bound_buffer_.reserve(2 * target.height), *row_ends = row_begins + target.height;
    const uint32_t pitch = target.pitch;
    int row_count = 0;
    for (uint32_t first_run = root, row_offset = run_bounds_[2 * root] / pitch * pitch; first_run < run_count_;
         row_offset += pitch) {
      const uint32_t end_run = count_transitions_before(row_offset + pitch) / 2;
      while (first_run < end_run && parents_[first_run] != root) ++first_run;
      if (first_run == end_run) break;
      uint32_t last_run = end_run - 1;
      while (parents_[last_run] != root) --last_run;
      row_begins[row_count] = static_cast<int>(run_bounds_[2 * first_run] - row_offset);
      row_ends[row_count++] = static_cast<int>(run_bounds_[2 * last_run + 1] - row_offset);
      first_run = end_run;
    }

    Point* convex_hull = vertex_buffer_.reserve(2 * (row_count + 1));
    const int vertex_count = compute_convex_hull(row_begins, row_ends, row_count, convex_hull);
    std::fill_n(convex_hull + vertex_count, 8, convex_hull[0]);
    EdgeRectangle* rectangles = rectangle_buffer_.reserve(vertex_count);
    Ops::compute_edge_rectangles(convex_hull, vertex_count, rectangles);
    return *std::min_element(rectangles, rectangles + vertex_count, [](auto& a, auto& b) { return is_smaller(a, b); });
  }

  uint32_t run_count_ = 0;
  Word* words_ = nullptr;
  uint32_t* run_bounds_ = nullptr;  // (run_count_, 2) begin and end positions.
  uint32_t* parents_ = nullptr;     // (run_count_,)
  ScratchBuffer<Word> word_buffer_;
  ScratchBuffer<uint32_t> run_bound_buffer_, parent_buffer_, area_buffer_;
  ScratchBuffer<MergeRange> merge_buffer_;
  ScratchBuffer<int> row_bound_buffer_;
  ScratchBuffer<Point> vertex_buffer_;
  ScratchBuffer<EdgeRectangle> rectangle_buffer_;
};

}  // namespace kcpnet::cpu
