#include "cpu/instruction_sets.h"

#include <cstdlib>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "error.h"

namespace fmha::cpu {
namespace {

#if defined(__x86_64__)
// Linux saves the tile registers only for a process that has asked, and before 5.16 for none.
bool enable_amx() {
  constexpr unsigned kAmxBf16 = 1u << 22, kAmxTile = 1u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16) && (edx & kAmxTile) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Best first.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512_vnni", &kAvx512VnniKernel});
      sets.push_back({"avx512", &kAvx512Kernel});
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
        // Only on AMD does its dot product outrun two FMAs.
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), {"avx512_bf16", &kAvx512Bf16Kernel});
        if (enable_amx()) sets.insert(sets.begin(), {"amx", &kAmxKernel});
      }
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
