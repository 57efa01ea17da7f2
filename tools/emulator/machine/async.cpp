#include "machine/async.h"

#include <cstring>
#include <vector>

#include "machine/settings.h"
#include "machine/shared.h"

namespace emulator {
namespace {

struct Copy {
  int offset;
  char* destination;
  char data[16];
  Site site;
};

std::vector<Copy> in_flight[kMaxThreads];

}  // namespace

void start_async() {
  for (auto& copies : in_flight) copies.clear();
}

void start_copy(int offset, const char* source, int thread, Site site) {
  Copy copy{offset, begin_shared_write(offset, thread, site), {}, site};
  if (source) std::memcpy(copy.data, source, sizeof(copy.data));
  if (settings.eager) std::memcpy(copy.destination, copy.data, sizeof(copy.data));
  in_flight[thread].push_back(copy);
}

void finish_copies() {
  for (const Copy& copy : in_flight[running.thread]) {
    std::memcpy(copy.destination, copy.data, sizeof(copy.data));
    end_shared_write(copy.offset, running.thread);
  }
  in_flight[running.thread].clear();
}

void require_no_copies_in_flight() {
  const auto& copies = in_flight[running.thread];
  if (settings.checks && !copies.empty())
    report("racecheck", copies[0].site, "a copy is still in flight when its thread ends");
}

}  // namespace emulator
