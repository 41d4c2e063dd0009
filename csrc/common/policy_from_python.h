// Reads the named tuples of fastalign/backends/policy_epilogue.py, as from_python.h does the
// others.
#pragma once

#include "from_python.h"
#include "policy_epilogue.h"

namespace fastalign::python {

inline Rollouts rollouts(py::handle object) {
  const auto floats = [&](const char* name) { return pointer<const float>(object.attr(name)); };
  return {floats("policy"),
          floats("entropy"),
          floats("old"),
          floats("reference"),
          floats("advantages"),
          floats("weights"),
          pointer<const bool>(object.attr("live")),
          pointer<const int64_t>(object.attr("offsets")),
          object.attr("per_token_advantages").cast<bool>(),
          object.attr("sequence_count").cast<int64_t>(),
          numel(object.attr("policy"))};
}

inline PolicyOptions policy_options(py::handle object) {
  const auto number = [&](const char* name) { return object.attr(name).cast<float>(); };
  return {static_cast<Form>(object.attr("form").cast<int>()),
          static_cast<Level>(object.attr("level").cast<int>()),
          static_cast<Estimator>(object.attr("estimator").cast<int>()),
          object.attr("correct_kl").cast<bool>(),
          object.attr("average").cast<bool>(),
          number("log_low"),
          number("log_high"),
          number("log_dual"),
          number("power"),
          number("kl_coef"),
          number("entropy_coef"),
          pointer<const float>(object.attr("reshape"))};
}

inline PolicyResults policy_results(py::handle object) {
  return {pointer<float>(object.attr("terms")), pointer<float>(object.attr("by_policy")),
          pointer<float>(object.attr("by_entropy")), pointer<float>(object.attr("log_weights"))};
}

}  // namespace fastalign::python
