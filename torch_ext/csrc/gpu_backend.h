// The ops on a GPU. `Runtime` is torch's side of one: `device_index(tensor)`, a `Guard` that makes
// that device the current one, `stream(index)` and `empty(like, sizes, type)`.
#pragma once

#include "environment.h"
#include "launch.h"
#include "ops.h"

namespace fmha {

inline Device chosen_device(int index) {
  Device device = gpu::covered_device(index);
  const bool hopper = device.target == Target::sm_90a;
  device.allows_wgmma = environment_switch("FMHA_WGMMA", hopper);
  FMHA_REQUIRE(hopper || !device.allows_wgmma,
               "FMHA_WGMMA=1 needs a GPU of compute capability 9.0 and a build for sm_90a, got ",
               device.name);
  return device;
}

template <class Runtime>
struct GpuBackend {
  static constexpr DeviceKind kDevice = DeviceKind::gpu;
  static constexpr auto empty = Runtime::empty;

  static bool wants_validation(const Tensor& tensor) {
    return environment_switch("FMHA_VALIDATE", false) && !gpu::is_capturing(OnDevice(tensor).stream);
  }

  static void prefill(PrefillParams params, const Tensor& q, const Tensor& out) {
    const OnDevice current(q);
    // Freeing these on return is safe: torch hands their memory only to later work on this stream.
    std::vector<Tensor> scratch;
    const auto new_scratch = [&](const std::vector<int64_t>& sizes, ScalarType type) {
      return scratch.emplace_back(empty(q, sizes, type));
    };

    if (!Argument("q", q).is_aligned(kGpuAlignment)) {
      const Tensor copy = new_scratch(sizes_of(q), q.scalar_type());
      copy_into(copy, q);
      params.q = Argument("q", copy).as_rows(params.q.type);
    }
    const bool out_in_place = Argument("out", out).is_aligned(kGpuAlignment);
    const Tensor result = out_in_place ? out : new_scratch(sizes_of(out), out.scalar_type());
    params.out = Argument("out", result).as_rows(params.out.type);

    gpu::launch(params, current.device, current.stream,
                [&](int64_t bytes) { return new_scratch({bytes}, ScalarType::Byte).data_ptr(); });
    if (!out_in_place) copy_into(out, result);
  }

  static void append(const WriteParams& params, const Tensor& k) {
    gpu::launch_append(params, OnDevice(k).stream);
  }
  static void quantize(const WriteParams& params, const Tensor& x) {
    gpu::launch_quantize(params, OnDevice(x).stream);
  }

  static void select(const SelectParams& params, const Tensor& q) {
    const OnDevice current(q);
    OptionalTensor scratch;
    gpu::launch(params, current.device, current.stream, [&](int64_t bytes) {
      return scratch.emplace(empty(q, {bytes}, ScalarType::Byte)).data_ptr();
    });
  }

  static void merge(const MergeParams& params, const Tensor& outs) {
    gpu::launch(params, OnDevice(outs).stream);
  }

  static std::string explain(const PrefillParams& params, const Tensor& q) {
    return kernel_names(params, OnDevice(q).device);
  }

  static std::string describe(Tensor tensor) { return gpu::describe(OnDevice(tensor).device); }

 private:
  struct OnDevice {
    typename Runtime::Guard guard;
    Device device;
    Stream stream;

    explicit OnDevice(const Tensor& tensor) : OnDevice(Runtime::device_index(tensor)) {}
    explicit OnDevice(int index)
        : guard(index), device(chosen_device(index)), stream(Runtime::stream(index)) {}
  };
};

}  // namespace fmha
