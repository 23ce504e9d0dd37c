// The CPU backend of the feature operator.
#pragma once

#include <string>
#include <vector>

#include "../features/common.h"

namespace kcpnet::cpu {

// Returns the names of the code paths that this processor supports, fastest first. Their results are bit-identical.
std::vector<std::string> get_code_path_names();

// Writes (roi_count, kFeatureCount) features to batch.output, on up to `thread_count` OpenMP threads. Invalid RoIs get
// zeros. Throws std::invalid_argument if `code_path_name` is not in get_code_path_names().
void compute_features(const Batch& batch, int thread_count, const std::string& code_path_name);

}  // namespace kcpnet::cpu
