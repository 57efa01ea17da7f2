// Kahan's sum, whose error does not grow with the number of terms.
#pragma once

#include "core/numeric.h"

namespace fmha {

class CompensatedSum {
 public:
  FMHA_INLINE void add(float term) {
    const float owed = term - excess_, sum = sum_ + owed, excess = (sum - sum_) - owed;
    excess_ = FMHA_MATH(fabsf)(excess) < kInfinity ? excess : 0.0f;  // or an infinite sum would turn NaN
    sum_ = sum;
  }

  FMHA_INLINE float value() const { return sum_; }

 private:
  float sum_ = 0.0f, excess_ = 0.0f;
};

}  // namespace fmha
