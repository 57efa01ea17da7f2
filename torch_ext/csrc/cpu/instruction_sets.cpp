#include "cpu/instruction_sets.h"

#include <cstdlib>
#include <string>

#include "error.h"

namespace fmha::cpu {
namespace {

// Best first.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &kAvx512Kernel});
    }
    sets.push_back({"avx2", &kAvx2Kernel});
  }
#endif
  sets.push_back({"portable", &kPortableKernel});
  return sets;
}

InstructionSet choose() {
  const char* variable = std::getenv("FMHA_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string accepted;
  for (const InstructionSet& set : supported_sets()) {
    if (wanted.empty() || wanted == set.name) return set;
    accepted += (accepted.empty() ? "" : ", ") + std::string(set.name);
  }
  fail("FMHA_CPU_ISA is '", wanted, "'; this processor accepts: ", accepted);
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

}  // namespace fmha::cpu
