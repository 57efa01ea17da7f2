// The GPU kernels' entry points. They know nothing of torch, include no vendor header, never wait
// for the device, and throw std::runtime_error.
#pragma once

#include <functional>

#include "core/params.h"
#include "host/device.h"

namespace fmha::gpu {

// `index` must be the current device. Throws, with the command to rebuild, if no kernel runs on it.
Device covered_device(int index);

std::string describe(const Device& device);

bool is_capturing(Stream stream);

// Returns device memory, aligned to 16 bytes, that stays the call's until the stream has run it.
using Allocate = std::function<void*(int64_t bytes)>;

void launch(const PrefillParams& params, const Device& device, Stream stream, const Allocate& allocate);
void launch_append(const WriteParams& params, Stream stream);
void launch_quantize(const WriteParams& params, Stream stream);
void launch(const SelectParams& params, const Device& device, Stream stream, const Allocate& allocate);
void launch(const MergeParams& params, Stream stream);

}  // namespace fmha::gpu
