#include "machine/named_barriers.h"

#include <bitset>

#include "machine/order.h"

namespace emulator {
namespace {

constexpr int kNames = 16;

struct NamedBarrier {
  int threads, waiting;
  std::bitset<kMaxThreads> arrived;
  Site site;
  uint32_t openings;
  Knowledge arriving, completed;
};

NamedBarrier barriers[kNames];
int ended_threads;

}  // namespace

void reset_named_barriers() {
  for (NamedBarrier& barrier : barriers) barrier.arrived.reset();
  ended_threads = 0;
}

void come_to_named_barrier(int name, int threads, bool waits, Site site) {
  if (name < 1 || name >= kNames) report("synccheck", site, "a named barrier must be one of 1 to 15");
  NamedBarrier& barrier = barriers[name];
  if (barrier.arrived.any() && barrier.threads != threads)
    report("synccheck", site, "a named barrier has another count at " + barrier.site.spell());
  if (barrier.arrived[running.thread])
    report("synccheck", site, "a warp comes to a named barrier twice before it opens");
  barrier.waiting = (barrier.arrived.any() ? barrier.waiting : 0) + waits;
  barrier.threads = threads;
  barrier.site = site;
  barrier.arrived.set(running.thread);
  release_into(barrier.arriving);

  const uint32_t openings = barrier.openings;
  if (int(barrier.arrived.count()) == threads) {
    barrier.arrived.reset();
    barrier.completed = barrier.arriving;
    if (barrier.waiting == order.threads) order_everything();  // it is as a barrier of the block
    ++barrier.openings;
    wake(&barrier);
  }
  if (!waits) return;
  while (barrier.openings == openings) sleep_on(&barrier, site);
  acquire_from(barrier.completed);
}

void leave_named_barriers() {
  if (++ended_threads < order.threads) return;
  for (const NamedBarrier& barrier : barriers) {
    if (barrier.arrived.any()) report("synccheck", barrier.site, "a named barrier is left half full");
  }
}

}  // namespace emulator
