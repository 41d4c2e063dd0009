// Reads the named tuples of fastalign/backends/divergence.py.
#pragma once

#include "comparison.h"
#include "from_python.h"

namespace fastalign::python {

inline Matrix matrix_or_none(py::handle tensor) {
  return tensor.is_none() ? Matrix{} : matrix(tensor);
}

inline divergence::Model model(py::handle object) {
  return {matrix_or_none(FASTALIGN_GET(object, hidden)), FASTALIGN_GET(object, scale).cast<float>(),
          FASTALIGN_GET(object, softcap).cast<float>()};
}

inline divergence::Comparison comparison(py::handle object) {
  const py::object per_token = FASTALIGN_GET(object, inverse_temperature);
  return {model(FASTALIGN_GET(object, student)),   model(FASTALIGN_GET(object, teacher)),
          pointer<const float>(per_token),         numel(per_token),
          FASTALIGN_GET(object, kind).cast<int>(), FASTALIGN_GET(object, jsd_weight).cast<float>()};
}

inline divergence::Stored stored(py::handle object) {
  const py::object values = FASTALIGN_GET(object, values);
  const Matrix all = matrix(values);
  return {all.data,
          all.dtype,
          all.columns,
          all.stride,
          integer(FASTALIGN_CALL(values, stride), 1),
          pointer<const int64_t>(FASTALIGN_GET(object, rows))};
}

inline divergence::Piece piece(py::handle object) {
  if (py::hasattr(object, "values")) return {{}, nullptr, {}, stored(object)};
  return {matrix(FASTALIGN_GET(object, weight)),
          pointer<const float>(FASTALIGN_GET(object, bias)),
          matrix_or_none(FASTALIGN_GET(object, keep)),
          {}};
}

}  // namespace fastalign::python
