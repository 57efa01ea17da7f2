// For the schedules that spread a step's other work over the slots of an MfmaStream.
#pragma once

#include "core/basics.h"

namespace fmha {

// The columns [begin, end) of a lane's scores, or such a range of other jobs.
struct Columns {
  int begin, end;

  constexpr int count() const { return end - begin; }
};

template <class Job>
FMHA_DEVICE void for_each(Columns columns, Job job) {
  FMHA_UNROLL
  for (int column = columns.begin; column < columns.end; ++column) job(column);
}

// How many of `count` jobs come before `slot`, if the slots [first, end) share them.
constexpr int share(int count, int first, int end, int slot) {
  return ceil_div(count * clamped(slot - first, 0, end - first), end - first);
}

}  // namespace fmha
