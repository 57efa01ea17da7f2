#include "explain.h"

#include "environment.h"
#include "host/call_plan.h"

namespace fmha {
namespace {

struct TypicalGpu {
  const char* name;
  Target target;
  int compute_units, shared_kib_per_sm;
};

// MI300X, MI355X, A100, A10, L4, H100 SXM, B200 and RTX 5090.
constexpr TypicalGpu kTypicalGpus[] = {
    {"gfx942", Target::gfx942, 304, 64},  {"gfx950", Target::gfx950, 256, 160},
    {"sm_80", Target::sm_80, 108, 164},   {"sm_86", Target::sm_80, 72, 100},
    {"sm_89", Target::sm_80, 58, 100},    {"sm_90a", Target::sm_90a, 132, 228},
    {"sm_100f", Target::sm_80, 148, 228}, {"sm_120", Target::sm_80, 170, 100}};

}  // namespace

std::string kernel_names(const PrefillParams& params, const Device& device) {
  std::string names;
  for (const char* name : plan_call(params, device).kernel_names()) names += std::string(name) + " ";
  return names;
}

Device device_of_target(const std::string& target) {
  std::string accepted;
  for (const TypicalGpu& gpu : kTypicalGpus) {
    accepted += (accepted.empty() ? "" : ", ") + std::string(gpu.name);
    if (target != gpu.name) continue;
    Device device{target, target, gpu.target, gpu.compute_units, gpu.shared_kib_per_sm * 1024};
    device.allows_wgmma = environment_switch("FMHA_WGMMA", true);
    return device;
  }
  fail("target must be one of ", accepted, ", got '", target, "'");
}

}  // namespace fmha
