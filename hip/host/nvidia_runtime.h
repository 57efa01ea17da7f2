#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "host/device.h"
#include "isa/isa.h"

namespace fmha::runtime {

using namespace isa;

inline void require_success(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again, against some later op
  throw std::runtime_error(std::string("fmha: could not ") + action + ": " + cudaGetErrorString(error));
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    entry(const __grid_constant__ typename Kernel::Arguments arguments, uint32_t first_block) {
  extern __shared__ __align__(1024) char shared[];
  Kernel::run(arguments, first_block + blockIdx.x, {uint32_t(__cvta_generic_to_shared(shared))});
}

template <class Kernel>
void launch(Grid grid, typename Kernel::Arguments arguments, Stream stream) {
  const auto* kernel = reinterpret_cast<const void*>(&entry<Kernel>);
  if (grid.shared_bytes > 48 * 1024) {
    require_success(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserve shared memory");
  }
  void* pointers[] = {&arguments, &grid.first_block};
  require_success(cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), pointers, grid.shared_bytes,
                                   static_cast<cudaStream_t>(stream)),
                  "launch a kernel");
}

// `index` is the current device. `AnyKernel` shows whether the library holds code for it.
template <class AnyKernel>
Device query_device(int index) {
  cudaDeviceProp properties;
  require_success(cudaGetDeviceProperties(&properties, index), "query the GPU");
  Device device{properties.name, "", std::nullopt, properties.multiProcessorCount,
                int(properties.sharedMemPerMultiprocessor)};
  if (properties.major < 8) return device;
  device.architecture = std::to_string(properties.major) + "." + std::to_string(properties.minor);

  cudaFuncAttributes attributes;
  const cudaError_t error =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(&entry<AnyKernel>));
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return device;
  }
  require_success(error, "load the kernels");
  const bool hopper =
      device.architecture == "9.0" && std::string(FMHA_BUILT_TARGETS).find("sm_90a") != std::string::npos;
  device.target = hopper ? Target::sm_90a : Target::sm_80;
  return device;
}

inline bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require_success(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

constexpr const char* kTargetsVariable = "TORCH_CUDA_ARCH_LIST";

}  // namespace fmha::runtime
