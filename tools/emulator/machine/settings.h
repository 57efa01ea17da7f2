// What Python sets before a call and reads after it. `_native.py` mirrors these structures.
#pragma once

#include <cstdint>

namespace emulator {

// Runs a grid in place of the kernel's source, and returns whether that succeeded.
using Interpreter = bool (*)(const char* kernel, uint32_t first_block, uint32_t blocks, int threads,
                             int shared_bytes, const void* arguments, int argument_bytes,
                             const int64_t* allocations, int allocation_count);

struct Settings {
  bool checks;
  bool eager;  // asynchronous work completes as early as is legal, not as late; warps run in reverse
  bool count_bank_conflicts;
  int32_t compute_units;
  Interpreter interpreter;  // may be null
};

struct Counts {
  int64_t multiply_adds;
  int64_t cache_bytes;  // read from k_cache and v_cache
  int64_t most_block_cache_bytes;
  int64_t operand_reads;         // of shared memory, in warp instructions
  int64_t bank_conflicts;        // the extra cycles that those take
  int64_t bytes_left_in_flight;  // of copies, summed over every wait for a group of them
};

inline Settings settings;
inline Counts counts;

}  // namespace emulator
