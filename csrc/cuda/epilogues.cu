#include "launch.cuh"
#include "pair_epilogue.cuh"
#include "token_epilogue.cuh"

namespace fastalign::cuda {

void pair_epilogue(Stream stream, const Pairs& pairs, const PairOptions& options, float* terms,
                   float* derivative) {
  launch("pair_epilogue", pair_epilogue_kernel, blocks_for(pairs.pair_count, 1), stream, pairs,
         options, terms, derivative);
}

void token_epilogue(Stream stream, const Rollouts& rollouts, const TokenOptions& options,
                    const TokenResults& out) {
  launch("token_epilogue", token_epilogue_kernel, blocks_for(rollouts.sequence_count, 1), stream,
         rollouts, options, out);
}

}  // namespace fastalign::cuda
