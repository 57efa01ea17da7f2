// The CPU kernels. Their parameters have been checked. So have the values in their index tensors, but another
// thread may have changed those since.
#pragma once

#include <string>

#include "core/params.h"

namespace fmha::cpu {

void prefill(const PrefillParams& params);
void append(const WriteParams& params);
void quantize(const WriteParams& params);
void select(const SelectParams& params);
void merge(const MergeParams& params);

// For `fmha bench`: keeps every thread's FMA pipes full for `steps` steps, and returns the FLOPs.
int64_t run_bare_fmas(int64_t steps);

// Names the instruction set in use.
std::string describe();

}  // namespace fmha::cpu
