// A thread may be set to flush subnormals or to round otherwise, as by torch.set_flush_denormal. The
// conversions of 16-bit and FP8 values go through subnormals, so they need IEEE 754's default mode.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace fmha {

// On this thread, while the object lives.
class DefaultFloatingPointMode {
 public:
  DefaultFloatingPointMode(const DefaultFloatingPointMode&) = delete;
#ifdef __x86_64__
  // Nothing here uses the x87 unit, whose state is most of the cost of `fesetenv`.
  DefaultFloatingPointMode() : callers_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatingPointMode() { _mm_setcsr(callers_); }

 private:
  unsigned callers_;
#else
  DefaultFloatingPointMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPointMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

}  // namespace fmha
