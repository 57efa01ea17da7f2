// Asynchronous copies from global to shared memory.
#pragma once

#include "machine/block.h"

namespace emulator {

void start_async();

// Copies 16 bytes for `thread`; a null `source` gives zeros.
void start_copy(int offset, const char* source, int thread, Site site);

// Completes the running thread's copies.
void finish_copies();

// A copy that outlives its thread could land in the next block's shared memory.
void require_no_copies_in_flight();

}  // namespace emulator
