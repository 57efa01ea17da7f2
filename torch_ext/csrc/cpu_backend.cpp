// Defines the ops, and implements them for CPU tensors.
#include "cpu/kernels.h"
#include "ops.h"

namespace fmha {
namespace {

struct CpuBackend {
  static constexpr DeviceKind kDevice = DeviceKind::cpu;
  static constexpr auto empty = empty_on_device_of;

  static bool wants_validation(const Tensor&) { return true; }
  static void prefill(const PrefillParams& params, const Tensor&, const Tensor&) { cpu::prefill(params); }
  static void append(const WriteParams& params, const Tensor&) { cpu::append(params); }
  static void quantize(const WriteParams& params, const Tensor&) { cpu::quantize(params); }
  static void select(const SelectParams& params, const Tensor&) { cpu::select(params); }
  static void merge(const MergeParams& params, const Tensor&) { cpu::merge(params); }
  static std::string explain(const PrefillParams&, const Tensor&) { return "cpu_" + cpu::describe(); }
  static std::string describe(Tensor) { return cpu::describe(); }
};

std::string built_targets() { return FMHA_BUILT_TARGETS; }
std::string built_version() { return FMHA_VERSION; }

}  // namespace

STABLE_TORCH_LIBRARY(fmha, library) {
  define_ops(library);
  library.def("built_targets() -> str");
  library.def("built_version() -> str");
  library.def("run_bare_fmas(int steps) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(fmha, CompositeExplicitAutograd, library) {
  library.impl("built_targets", TORCH_BOX(&built_targets));
  library.impl("built_version", TORCH_BOX(&built_version));
  library.impl("run_bare_fmas", TORCH_BOX(&cpu::run_bare_fmas));
}

STABLE_TORCH_LIBRARY_IMPL(fmha, CPU, library) { Ops<CpuBackend>::implement(library); }

}  // namespace fmha
