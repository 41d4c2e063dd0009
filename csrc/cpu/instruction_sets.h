// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace fastalign::cpu {

// setup.py defines FASTALIGN_HAS_<set> for each build that the compiler could make.
extern const Kernels kernels_avx512_bf16, kernels_avx512, kernels_avx2, kernels_neon,
    kernels_portable;

// The best comes first.
inline std::vector<std::pair<std::string, const Kernels*>> instruction_sets() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef FASTALIGN_HAS_avx2
  // Every processor with AVX2 has F16C, for which older compilers have no test.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FASTALIGN_HAS_avx512
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
#ifdef FASTALIGN_HAS_avx512_bf16
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    found.emplace_back("avx512_bf16", &kernels_avx512_bf16);
  }
#endif
  if (avx512) found.emplace_back("avx512", &kernels_avx512);
#endif
  if (avx2) found.emplace_back("avx2", &kernels_avx2);
#endif
#ifdef FASTALIGN_HAS_neon
  found.emplace_back("neon", &kernels_neon);
#endif
  found.emplace_back("portable", &kernels_portable);
  return found;
}

}  // namespace fastalign::cpu
