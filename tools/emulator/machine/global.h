// Global memory. An address remembers the argument that it came from, and memcheck holds it to that.
#pragma once

#include <vector>

#include "machine/block.h"

namespace emulator {

struct Dimension {
  int64_t size, stride;  // in bytes
};

// The page-table entries, as byte offsets [begin, end), that a block may read for a request.
struct TableSpan {
  int64_t begin, end;
};

struct Buffer;

constexpr const char* kAllocationName = "a result or scratch";

void forget_buffers();
void add_buffer(const std::string& name, const void* base, int element_bytes,
                std::vector<Dimension> dimensions, bool writable);
void add_constant(const void* base, int bytes);  // unless it is there already
void set_table_spans(const TableSpan* spans, int64_t requests);

// Plays another thread that refills the contiguous argument at `base`: each read finds the bytes of any of
// `count` versions of it. No request then has table entries of its own.
void change_between_reads(const void* base, const void* versions, int count, uint32_t seed);

// A pointer into an allocation, among a launch's arguments, makes what lies before it and what lies after it
// two buffers. So each part of the scratch is held to its own bounds.
void start_global_launch(const void* arguments, int bytes);
void start_global_block();

// A thread serves the request that it last took from a schedule, or from its block's planner.
void note_request_read(int request);

// The results and each part of the scratch, as pairs of an address and a size.
std::vector<int64_t> allocations();

// Null if no argument or allocation starts at `base`.
const Buffer* buffer_at(const void* base);

void check_global_read(const Buffer* buffer, uintptr_t address, int bytes, Site site);
void check_global_atomic(const Buffer* buffer, uintptr_t address, int bytes, Site site);
void check_global_write(const Buffer* buffer, uintptr_t address, int bytes, Site site);

}  // namespace emulator
