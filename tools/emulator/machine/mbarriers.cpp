#include "machine/mbarriers.h"

#include <map>

#include "machine/order.h"
#include "machine/shared.h"

namespace emulator {
namespace {

constexpr int kMbarrierBytes = 8;

struct Mbarrier {
  int count, pending;
  uint32_t phase;
  Knowledge arriving, completed;  // of the current phase, and of those before it
};

std::map<int, Mbarrier> mbarriers;

// Counts as a read, so that using an mbarrier before its set-up is visible is a finding.
Mbarrier& mbarrier_at(int offset, Site site) {
  read_shared(offset, kMbarrierBytes, running.thread, site);
  return mbarriers[offset];
}

}  // namespace

void init_mbarrier(int offset, int count, Site site) {
  write_shared(offset, kMbarrierBytes, running.thread, site);
  mbarriers[offset] = {count, count, 0, {}, {}};
}

void arrive(int offset, Site site) {
  Mbarrier& mbarrier = mbarrier_at(offset, site);
  release_into(mbarrier.arriving);
  if (--mbarrier.pending > 0) return;
  mbarrier.pending = mbarrier.count;
  mbarrier.completed = mbarrier.arriving;
  ++mbarrier.phase;
  wake(&mbarrier);
}

void wait_for_phase(int offset, uint32_t parity, Site site) {
  Mbarrier& mbarrier = mbarrier_at(offset, site);
  while (mbarrier.phase % 2 == parity) sleep_on(&mbarrier, site);
  acquire_from(mbarrier.completed);
}

}  // namespace emulator
