// A thread may be set to flush subnormals or to round otherwise, as by torch.set_flush_denormal. The
// conversions of 16-bit and FP8 values go through subnormals, so they need IEEE 754's default mode.
#pragma once

#include <cfenv>

namespace fmha {

// On this thread, while the object lives.
class DefaultFloatingPointMode {
 public:
  DefaultFloatingPointMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatingPointMode(const DefaultFloatingPointMode&) = delete;
  ~DefaultFloatingPointMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace fmha
