// The pybind11 module. It takes raw addresses instead of tensors, so one build works with every PyTorch version.
// kcpnet.ops validates the arguments and allocates all memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/rotated_boxes.h"
#include "cpu/visual_features.h"
#include "cuda/operators.h"

namespace py = pybind11;
using kcpnet::Batch;

namespace {

template <class T>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// The arguments are the fields of Batch, with each pointer given as an address.
Batch make_batch(uintptr_t images, int64_t image_count, int height, int width, int64_t image_stride, int64_t row_stride,
                 uintptr_t image_sizes, uintptr_t rois, int64_t roi_count, double beta, unsigned family_mask,
                 uintptr_t output) {
  return {to_pointer<uint8_t>(images),
          image_count,
          image_stride,
          row_stride,
          height,
          width,
          to_pointer<int64_t>(image_sizes),
          to_pointer<float>(rois),
          roi_count,
          beta,
          family_mask,
          to_pointer<float>(output)};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Batch>(module, "Batch").def(py::init(&make_batch));
  module.attr("MAX_SIDE") = kcpnet::kMaxSide;
  module.def("get_cpu_paths", &kcpnet::cpu::get_code_path_names);
  module.def("compute_features_cpu", &kcpnet::cpu::compute_features, py::call_guard<py::gil_scoped_release>());
  module.def("estimate_rotated_boxes_cpu", &kcpnet::cpu::estimate_rotated_boxes,
             py::call_guard<py::gil_scoped_release>());
#ifdef KCPNET_CUDA_ARCHITECTURES
  module.attr("CUDA_ARCHITECTURES") = KCPNET_CUDA_ARCHITECTURES;
  module.def("get_cuda_workspace_size", &kcpnet::cuda::get_workspace_size);
  module.def("compute_features_cuda", [](const Batch& batch, uintptr_t workspace, int device, uintptr_t stream) {
    kcpnet::cuda::compute_features(batch, to_pointer<uint32_t>(workspace), device, to_pointer<void>(stream));
  });
  module.def("estimate_rotated_boxes_cuda", [](const Batch& batch, int device, uintptr_t stream) {
    kcpnet::cuda::estimate_rotated_boxes(batch, device, to_pointer<void>(stream));
  });
#else
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
}
