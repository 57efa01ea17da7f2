// Implements the ops for GPU tensors. A ROCm torch calls its devices "cuda" too.
#include "gpu_backend.h"

#include <torch/csrc/stable/accelerator.h>

// Weak, so that a GPU build also loads under a CPU torch, which lacks it.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace fmha {
namespace {

struct TorchRuntime {
  using Guard = torch::stable::accelerator::DeviceGuard;
  static constexpr auto empty = empty_on_device_of;

  static int device_index(const Tensor& tensor) { return tensor.get_device_index(); }

  static Stream stream(int index) {
    Stream stream = nullptr;
    FMHA_REQUIRE(aoti_torch_get_current_cuda_stream &&
                     aoti_torch_get_current_cuda_stream(index, &stream) == AOTI_TORCH_SUCCESS,
                 "torch did not give the current stream of device ", index);
    return stream;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fmha, CUDA, library) { Ops<GpuBackend<TorchRuntime>>::implement(library); }

}  // namespace fmha
