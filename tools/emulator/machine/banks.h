// Counts the bank conflicts of shared-memory reads, under the model in banks.cpp.
#pragma once

#include "machine/settings.h"

namespace emulator {

// The n-th read of each of a warp's lanes since the last barrier counts as one instruction.
void log_shared_read(int offset, int bytes, int thread);

inline void note_operand_read(int offset, int bytes, int thread) {
  if (settings.count_bank_conflicts) log_shared_read(offset, bytes, thread);
}

// Counts and forgets what was logged. A barrier calls it, since lanes that have diverged meet again there.
void count_bank_conflicts();

}  // namespace emulator
