// Making and copying tensors through the stable ABI.
#pragma once

#include <vector>

#include "argument.h"

namespace fmha {

// Contiguous and uninitialised.
Tensor empty_on_device_of(const Tensor& other, const std::vector<int64_t>& sizes, ScalarType type);

Tensor empty_on_host(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides, ScalarType type);

Tensor empty_like(const Tensor& tensor);

// Calls an op's default overload, which takes its arguments from `stack` and leaves its results there.
void call_op(const char* name, StableIValue* stack);

void copy_into(const Tensor& destination, const Tensor& source);

// The tensor itself if it is there already; otherwise this waits for its device.
Tensor on_host(const Tensor& tensor);

inline std::vector<int64_t> sizes_of(const Tensor& tensor) { return tensor.sizes().vec(); }

}  // namespace fmha
