// The functions through which Python describes a call.
#include "machine/global.h"
#include "machine/settings.h"

#pragma GCC visibility push(default)
extern "C" {

void begin_call(const emulator::Settings* settings) {
  emulator::settings = *settings;
  emulator::counts = {};
  emulator::forget_buffers();
}

void add_argument(const char* name, const void* base, int element_bytes,
                  const emulator::Dimension* dimensions, int rank, bool writable) {
  emulator::add_buffer(name, base, element_bytes, {dimensions, dimensions + rank}, writable);
}

void limit_table_reads(const emulator::TableSpan* spans, int64_t requests) {
  emulator::set_table_spans(spans, requests);
}

void change_between_reads(const void* base, const void* versions, int count, uint32_t seed) {
  emulator::change_between_reads(base, versions, count, seed);
}

void read_counts(emulator::Counts* counts) { *counts = emulator::counts; }
}
#pragma GCC visibility pop
