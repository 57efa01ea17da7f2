#include "cpu/kernels.h"

#include "error.h"

namespace fmha::cpu {

void prefill(const PrefillParams&) { fail("the CPU kernel is not built"); }
void append(const AppendParams&) { fail("the CPU kernel is not built"); }
void merge(const MergeParams&) { fail("the CPU kernel is not built"); }
std::string describe() { return "none"; }

}  // namespace fmha::cpu
