// All that fmha takes from a ROCm torch's libtorch_hip.so. The tensors and streams are a CUDA torch's.
#include <dlfcn.h>

#include <cstdint>

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  void* function = dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), __func__);
  return reinterpret_cast<decltype(&aoti_torch_get_current_cuda_stream)>(function)(device, stream);
}
