// Reads torch tensors and the interface's named tuples into plain structs.
//
// Everything goes through Python attributes, so the extensions need no torch headers, and one
// build serves every torch version. The caller keeps the tensors alive, and holds the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "arguments.h"
#include "preference_epilogue.h"
#include "softmax.h"

namespace fastalign::python {

namespace py = pybind11;

// Null for None.
template <class T>
T* pointer(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

inline int64_t integer(const py::tuple& values, int index) { return values[index].cast<int64_t>(); }

inline int64_t numel(py::handle tensor) { return tensor.attr("numel")().cast<int64_t>(); }

inline Dtype dtype(py::handle tensor) {
  const std::string name = py::str(tensor.attr("dtype"));
  if (name == "torch.bfloat16") return Dtype::kBFloat16;
  if (name == "torch.float16") return Dtype::kFloat16;
  if (name == "torch.float32") return Dtype::kFloat32;
  throw std::invalid_argument("the native kernels do not take " + name);
}

inline Tensor3 tensor3(py::handle tensor) {
  const py::tuple shape = tensor.attr("shape"), stride = tensor.attr("stride")();
  return {pointer<void>(tensor), dtype(tensor),      integer(shape, 0),  integer(shape, 1),
          integer(shape, 2),     integer(stride, 0), integer(stride, 1), integer(stride, 2)};
}

inline Matrix matrix(py::handle tensor) {
  const py::tuple shape = tensor.attr("shape"), stride = tensor.attr("stride")();
  return {pointer<void>(tensor), dtype(tensor), integer(shape, 0), integer(shape, 1),
          integer(stride, 0)};
}

inline Logits logits(py::handle object) {
  return {tensor3(object.attr("values")), pointer<const int64_t>(object.attr("targets")),
          pointer<const float>(object.attr("inverse_temperature")),
          object.attr("shift").cast<int64_t>()};
}

inline Stats stats(py::handle object) {
  if (integer(object.attr("details").attr("shape"), 0) != kDetailRows) {
    throw std::invalid_argument(
        "the extension was built with other statistics than fastalign.backends.interface declares; "
        "reinstall fastalign");
  }
  return {pointer<float>(object.attr("logprobs")), pointer<float>(object.attr("entropy")),
          pointer<float>(object.attr("details")), numel(object.attr("logprobs"))};
}

inline Rows rows(py::handle object) {
  return {matrix(object.attr("hidden")), pointer<const int64_t>(object.attr("targets")),
          pointer<const float>(object.attr("inverse_temperature")),
          object.attr("scale").cast<float>(), object.attr("softcap").cast<float>()};
}

inline Slab slab(py::handle object) {
  return {object.attr("start").cast<int64_t>(), matrix(object.attr("weight")),
          pointer<const float>(object.attr("bias")), pointer<const float>(object.attr("factors"))};
}

inline Squares squares(py::handle object) {
  if (object.is_none()) return {};
  const Matrix sums = matrix(object.attr("sums"));
  return {pointer<const float>(object.attr("target_logits")), static_cast<float*>(sums.data),
          sums.stride};
}

inline Cache cache(py::handle object) {
  if (object.is_none()) return {};
  return {matrix(object.attr("values")), pointer<float>(object.attr("maxima"))};
}

inline Pairs pairs(py::handle object) {
  return {pointer<const float>(object.attr("policy")),
          pointer<const float>(object.attr("reference")),
          pointer<const bool>(object.attr("live")),
          pointer<const int64_t>(object.attr("offsets")),
          pointer<const float>(object.attr("per_pair")),
          object.attr("per_token_reference").cast<bool>(),
          object.attr("pair_count").cast<int64_t>(),
          numel(object.attr("policy"))};
}

inline PreferenceOptions preference_options(py::handle object) {
  return {object.attr("link").cast<int>(),   object.attr("beta_mode").cast<int>(),
          object.attr("base").cast<float>(), object.attr("w").cast<float>(),
          object.attr("k").cast<float>(),    object.attr("smoothing").cast<float>()};
}

}  // namespace fastalign::python
