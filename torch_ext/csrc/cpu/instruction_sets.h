// Chooses the instruction set at run time.
#pragma once

#include "cpu/task.h"

namespace fmha::cpu {

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
};

// The one that FMHA_CPU_ISA names, or else the processor's best. The first success is kept.
const InstructionSet& instruction_set();

}  // namespace fmha::cpu
