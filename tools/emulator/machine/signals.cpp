#include "machine/signals.h"

#include <map>

#include "machine/order.h"
#include "machine/shared.h"

namespace emulator {
namespace {

constexpr int kSignalBytes = 8;

struct Signal {
  int count, pending;
  uint32_t phase;
  Knowledge arriving, completed;  // of the current phase, and of those before it
};

std::map<int, Signal> signals;

// Counts as a read, so that using a signal before its set-up is visible is a finding.
Signal& signal_at(int offset, Site site) {
  read_shared(offset, kSignalBytes, running.thread, site);
  return signals[offset];
}

}  // namespace

void init_signal(int offset, int count, Site site) {
  write_shared(offset, kSignalBytes, running.thread, site);
  signals[offset] = {count, count, 0, {}, {}};
}

void arrive(int offset, Site site) {
  Signal& signal = signal_at(offset, site);
  release_into(signal.arriving);
  if (--signal.pending > 0) return;
  signal.pending = signal.count;
  signal.completed = signal.arriving;
  ++signal.phase;
  wake(&signal);
}

void wait_for_phase(int offset, uint32_t parity, Site site) {
  Signal& signal = signal_at(offset, site);
  while (signal.phase % 2 == parity) sleep_on(&signal, site);
  acquire_from(signal.completed);
}

}  // namespace emulator
