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
          pointer<const bool>(FASTALIGN_GET(object, live)),
          pointer<const int64_t>(FASTALIGN_GET(object, offsets)),
          FASTALIGN_GET(object, per_token_advantages).cast<bool>(),
          FASTALIGN_GET(object, sequence_count).cast<int64_t>(),
          numel(FASTALIGN_GET(object, policy))};
}

inline PolicyOptions policy_options(py::handle object) {
  const auto number = [&](const char* name) { return object.attr(name).cast<float>(); };
  return {static_cast<Form>(FASTALIGN_GET(object, form).cast<int>()),
          static_cast<Level>(FASTALIGN_GET(object, level).cast<int>()),
          static_cast<Estimator>(FASTALIGN_GET(object, estimator).cast<int>()),
          FASTALIGN_GET(object, correct_kl).cast<bool>(),
          FASTALIGN_GET(object, average).cast<bool>(),
          number("log_low"),
          number("log_high"),
          number("log_dual"),
          number("power"),
          number("kl_coef"),
          number("entropy_coef"),
          pointer<const float>(FASTALIGN_GET(object, reshape))};
}

inline PolicyResults policy_results(py::handle object) {
  return {pointer<float>(FASTALIGN_GET(object, terms)),
          pointer<float>(FASTALIGN_GET(object, by_policy)),
          pointer<float>(FASTALIGN_GET(object, by_entropy)),
          pointer<float>(FASTALIGN_GET(object, log_weights))};
}

}  // namespace fastalign::python
