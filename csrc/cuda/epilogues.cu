#include "launch.cuh"
#include "policy_epilogue.cuh"
#include "preference_epilogue.cuh"

namespace fastalign::cuda {

void preference_epilogue(Stream stream, const Pairs& pairs, const PreferenceOptions& options,
                         float* terms, float* derivative) {
  launch("preference_epilogue", preference_epilogue_kernel, blocks_for(pairs.pair_count, 1), stream,
         pairs, options, terms, derivative);
}

void policy_epilogue(Stream stream, const Rollouts& rollouts, const PolicyOptions& options,
                     const PolicyResults& out) {
  launch("policy_epilogue", policy_epilogue_kernel, blocks_for(rollouts.sequence_count, 1), stream,
         rollouts, options, out);
}

}  // namespace fastalign::cuda
