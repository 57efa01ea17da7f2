// The CPU kernels. Their parameters and the values in their index tensors have been checked.
#pragma once

#include <string>

#include "core/params.h"

namespace fmha::cpu {

void prefill(const PrefillParams& params);
void append(const AppendParams& params);
void merge(const MergeParams& params);

// Names the instruction set in use.
std::string describe();

}  // namespace fmha::cpu
