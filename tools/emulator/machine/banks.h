// Counts the bank conflicts of shared-memory reads, under the model in banks.cpp.
#pragma once

#include "machine/settings.h"

namespace emulator {

// A warp's lanes take the same path, so the n-th read of each is one instruction.
void log_shared_read(int offset, int bytes, int thread);

inline void note_operand_read(int offset, int bytes, int thread) {
  if (settings.count_bank_conflicts) log_shared_read(offset, bytes, thread);
}

// Counts and forgets what a block logged.
void count_bank_conflicts();

}  // namespace emulator
