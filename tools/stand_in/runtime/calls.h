// What every call of the runtime shares: one lock, the error state, and the hooks of a test.
//
// No global of the stand-in is ever destroyed, since torch still calls it while the process exits.
#pragma once

#include <functional>

namespace stand_in {

// CUDA's runtime, its driver and HIP all give these the same numbers.
enum class Error {
  none = 0,
  invalid_value = 1,
  out_of_memory = 2,
  invalid_configuration = 9,
  invalid_device_function = 98,
  invalid_device = 101,
  no_kernel_image = 209,
  invalid_handle = 400,
  not_ready = 600,
  illegal_address = 700,
  not_supported = 801,
  capture_unsupported = 900,
};

inline void require(bool condition, Error otherwise) {
  if (!condition) throw otherwise;
}

// Runs `body` as the runtime's `function`, and returns the Error that it throws.
Error call(const char* function, const std::function<void()>& body);

inline thread_local Error last_error = Error::none;

// As on a GPU, a fault in a kernel fails every later call.
inline Error device_fault = Error::none;

}  // namespace stand_in

// The body of a runtime function whose result is a `Status`.
#define STAND_IN_CALL(...) return Status(stand_in::call(__func__, [&] { __VA_ARGS__; }))
