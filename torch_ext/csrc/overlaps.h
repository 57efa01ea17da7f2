// What an op writes must not share memory with itself, or with any other argument. These raise if it does.
// The arguments have passed their other checks.
#pragma once

#include "checks.h"

namespace fmha {

// `out` may take q's place, row for row.
void check_overlaps(const PrefillArguments& arguments, const Tensor& out, const OptionalTensor& lse,
                    const PrefillParams& params);

// The two caches may be one if k and v are, or may view one pool whole pages apart, as in transformers. On
// the CPU, k and v may lie in slots that are not written.
void check_overlaps(const AppendArguments& arguments, const WriteParams& params, DeviceKind device);

void check_overlaps(const QuantizeArguments& arguments);

}  // namespace fmha
