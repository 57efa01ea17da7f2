// Implements the ops for GPU tensors. A ROCm torch calls its devices "cuda" too.
#include "gpu_backend.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

namespace fmha {
namespace {

using CurrentStream = AOTITorchError (*)(int32_t device_index, Stream* stream);

// Looked up by hand. Linking to torch's GPU library would stop this one loading under a CPU torch,
// and a weak reference stays null, since torch does not make that library's symbols global.
CurrentStream find_current_stream() {
  constexpr bool kRocm = std::string_view(FMHA_BUILT_TARGETS).substr(0, 3) == "gfx";
  const char* name = kRocm ? "libtorch_hip.so" : "libtorch_cuda.so";
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  FMHA_REQUIRE(library, "this build is for ", FMHA_BUILT_TARGETS, " and needs a torch with ", name,
               ", which this torch has not loaded; rebuild fmha with this torch");
  void* function = dlsym(library, "aoti_torch_get_current_cuda_stream");
  FMHA_REQUIRE(function, "cannot ask torch for its current stream: ", dlerror());
  return reinterpret_cast<CurrentStream>(function);
}

struct TorchRuntime {
  using Guard = torch::stable::accelerator::DeviceGuard;
  static constexpr auto empty = empty_on_device_of;

  static int device_index(const Tensor& tensor) { return tensor.get_device_index(); }

  static Stream stream(int index) {
    static const CurrentStream current_stream = find_current_stream();
    Stream stream = nullptr;
    FMHA_REQUIRE(current_stream(index, &stream) == AOTI_TORCH_SUCCESS,
                 "torch did not give the current stream of device ", index);
    return stream;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fmha, CUDA, library) { Ops<GpuBackend<TorchRuntime>>::implement(library); }

}  // namespace fmha
