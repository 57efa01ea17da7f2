// The product's GPU back end, registered for CPU tensors under a namespace of its own.
#include <cstring>

#include "gpu_backend.h"
#include "machine/global.h"
#include "machine/settings.h"

namespace {

struct EmulatedRuntime {
  struct Guard {
    explicit Guard(int) {}
  };

  static int device_index(const fmha::Tensor&) { return emulator::settings.compute_units; }
  static fmha::Stream stream(int) { return nullptr; }

  // Starts as NaN, so that what a kernel fails to write shows.
  static fmha::Tensor empty(const fmha::Tensor& like, const std::vector<int64_t>& sizes,
                            fmha::ScalarType type) {
    fmha::Tensor tensor = fmha::empty_on_device_of(like, sizes, type);
    const int64_t bytes = tensor.numel() * tensor.element_size();
    if (bytes > 0) std::memset(tensor.data_ptr(), 0xFF, bytes);
    emulator::add_buffer(emulator::kAllocationName, tensor.data_ptr(), 1, {{bytes, 1}}, true);
    return tensor;
  }
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void register_ops(const char* name) {
  // Never destroyed: torch may be gone by the time that static objects are.
  fmha::define_ops(*new fmha::Library(fmha::Library::Kind::DEF, name, nullptr, __FILE__, __LINE__));
  fmha::Ops<fmha::GpuBackend<EmulatedRuntime>>::implement(
      *new fmha::Library(fmha::Library::Kind::IMPL, name, "CPU", __FILE__, __LINE__));
}
