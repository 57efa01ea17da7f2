#include "machine/block.h"

#include <cstring>
#include <stdexcept>
#include <vector>

#include "machine/async.h"
#include "machine/banks.h"
#include "machine/fiber.h"
#include "machine/global.h"
#include "machine/mbarriers.h"
#include "machine/named_barriers.h"
#include "machine/order.h"
#include "machine/settings.h"
#include "machine/shared.h"
#include "machine/wgmma.h"

namespace emulator {
namespace {

struct Lane {
  Context context;
  const void* sleeps_on;
  Site site;  // where it last stopped
  bool finished;
};

struct Rendezvous {
  int arrived;
  Site site;
};

const Launch* launch;
Lane lanes[kMaxThreads];
void* operands_of[kMaxThreads];
Rendezvous barrier, warps[kMaxWarps];
int runnable[kMaxThreads], runnable_count;  // a stack, which keeps one warp running while it can
Context host;
std::string finding;

void run_another() {
  Context* own = &lanes[running.thread].context;
  if (runnable_count == 0) return switch_fiber(own, host);
  running.thread = runnable[--runnable_count];
  switch_fiber(own, lanes[running.thread].context);
}

void release(int first, int count) {
  for (int i = 0; i < count; ++i) {
    const int thread = settings.eager ? first + i : first + count - 1 - i;
    if (thread != running.thread) runnable[runnable_count++] = thread;
  }
}

// Returns true for the last of `count` lanes to come, and for the others once they are released.
bool arrives_last(Rendezvous& rendezvous, int count, Site site, const char* what) {
  const Site first = rendezvous.arrived ? rendezvous.site : rendezvous.site = site;
  if (first.line != site.line || (first.file != site.file && std::strcmp(first.file, site.file) != 0)) {
    report("synccheck", site, std::string("divergent ") + what + ": other lanes are at " + first.spell());
  }
  lanes[running.thread].site = site;
  if (++rendezvous.arrived == count) {
    rendezvous.arrived = 0;
    return true;
  }
  run_another();
  return false;
}

void lane_main() {
  launch->body(running.block);
  require_no_copies_in_flight();
  require_no_wgmma_in_flight();
  leave_named_barriers();
  lanes[running.thread].finished = true;
  run_another();
}

std::string describe(const char* check, Site site, const std::string& problem) {
  return std::string("fmha emulator: ") + check + ": " + problem + "; in " + launch->kernel + " at " +
         site.spell() + ", block " + std::to_string(running.block) + ", warp " +
         std::to_string(running.warp()) + ", lane " + std::to_string(running.lane());
}

}  // namespace

std::string Site::spell() const {
  return std::string(std::strncmp(file, "./", 2) == 0 ? file + 2 : file) + ":" + std::to_string(line);
}

void run_block(const Launch& new_launch, uint32_t block) {
  launch = &new_launch;
  running = {block, -1, launch->warp_lanes};
  finding.clear();
  barrier = {};
  for (Rendezvous& warp : warps) warp = {};
  for (int thread = 0; thread < launch->threads; ++thread) lanes[thread] = {start_fiber(thread, lane_main)};
  start_order(launch->threads);
  start_shared(launch->shared_bytes);
  start_async();
  reset_wgmma();
  reset_mbarriers();
  reset_named_barriers();
  start_global_block();

  runnable_count = 0;
  release(0, launch->threads);
  running.thread = runnable[--runnable_count];
  switch_fiber(&host, lanes[running.thread].context);

  for (int thread = 0; finding.empty() && thread < launch->threads; ++thread) {
    if (lanes[thread].finished) continue;
    running.thread = thread;
    finding =
        describe("synccheck", lanes[thread].site, "deadlock: this lane waits for lanes that never come");
  }
  count_bank_conflicts();
  if (!finding.empty()) throw std::runtime_error(finding);
}

void report(const char* check, Site site, const std::string& problem) {
  finding = describe(check, site, problem);
  Context abandoned;
  switch_fiber(&abandoned, host);
  __builtin_unreachable();
}

void block_barrier(Site site) {
  if (!arrives_last(barrier, launch->threads, site, "barrier")) return;
  order_everything();
  count_bank_conflicts();
  release(0, launch->threads);
}

void warp_collective(Site site, void* operands, void (*execute)(void* const*, Site)) {
  const int first = running.thread - running.lane();
  operands_of[running.thread] = operands;
  if (!arrives_last(warps[running.warp()], running.warp_lanes, site, "collective")) return;
  execute(operands_of + first, site);
  release(first, running.warp_lanes);
}

void sleep_on(const void* reason, Site site) {
  lanes[running.thread].sleeps_on = reason;
  lanes[running.thread].site = site;
  run_another();
}

void wake(const void* reason) {
  for (int thread = 0; thread < launch->threads; ++thread) {
    if (lanes[thread].sleeps_on != reason) continue;
    lanes[thread].sleeps_on = nullptr;
    release(thread, 1);
  }
}

}  // namespace emulator
