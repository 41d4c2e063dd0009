#include "divergence.cuh"

#include "launch.cuh"

namespace fastalign::cuda {

using divergence::Pass;

static void compare_tiles(Stream stream, Pass pass, const Compared& slab, const float* constants,
                          float* parts, const Stored& out) {
  const dim3 tiles(blocks_for(slab.count, kComparedTokens),
                   blocks_for(slab.width, kComparedColumns));
  launch("compare_tiles", divergence::compare_tiles_kernel, tiles, stream, pass, slab, constants,
         parts, out);
}

void divergence_measure(Stream stream, const Compared& slab, float* parts, double* gaps) {
  compare_tiles(stream, Pass::kMeasure, slab, nullptr, parts, {});
  launch("fold_gaps", divergence::fold_gaps_kernel, blocks_for(slab.count, kWarps), stream, parts,
         blocks_for(slab.width, kComparedColumns), slab.count, gaps);
}

void divergence_mix(Stream stream, const Compared& slab, const float* constants, float* parts) {
  compare_tiles(stream, Pass::kMix, slab, constants, parts, {});
}

void divergence_gradient(Stream stream, const Compared& slab, const float* constants,
                         const Stored& out) {
  compare_tiles(stream, Pass::kGradient, slab, constants, nullptr, out);
}

}  // namespace fastalign::cuda
