// Banks are 4 bytes wide: 64 of them on gfx950, 32 elsewhere. A warp's read is served in phases of as
// many lanes as fill the banks once, and a phase takes a cycle for each distinct word on its fullest
// bank. Phases are runs of lanes, except for AMD's 16-byte reads.
#include "machine/banks.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "machine/block.h"
#include "machine/device.h"

namespace emulator {
namespace {

struct Read {
  int offset, bytes;
};

std::vector<Read> reads[kMaxThreads];

int phase_of(int lane, int bytes, int banks) {
  if (running.warp_lanes == 32 || bytes < 16) return lane / std::min(32, banks * 4 / std::max(bytes, 4));
  // By four lanes at a time, within each half of the warp.
  constexpr int kWith32Banks[] = {0, 1, 2, 3, 1, 0, 3, 2}, kWith64Banks[] = {0, 1, 1, 0, 1, 0, 0, 1};
  return lane / 32 * 4 + (banks == 32 ? kWith32Banks : kWith64Banks)[lane % 32 / 4];
}

int conflicts_of(int first_thread, size_t instruction) {
  const int banks = emulated_target() == fmha::Target::gfx950 ? 64 : 32;
  std::map<int, std::map<int, std::set<int>>> words_by_bank_by_phase;
  for (int lane = 0; lane < running.warp_lanes; ++lane) {
    if (instruction >= reads[first_thread + lane].size()) continue;
    const auto [offset, bytes] = reads[first_thread + lane][instruction];
    for (int word = offset / 4; word * 4 < offset + bytes; ++word) {
      words_by_bank_by_phase[phase_of(lane, bytes, banks)][word % banks].insert(word);
    }
  }
  int conflicts = 0;
  for (const auto& [phase, words_by_bank] : words_by_bank_by_phase) {
    size_t cycles = 1;
    for (const auto& [bank, words] : words_by_bank) cycles = std::max(cycles, words.size());
    conflicts += cycles - 1;
  }
  return conflicts;
}

}  // namespace

void log_shared_read(int offset, int bytes, int thread) { reads[thread].push_back({offset, bytes}); }

void count_bank_conflicts() {
  if (!settings.count_bank_conflicts) return;
  for (int first = 0; first < kMaxThreads; first += running.warp_lanes) {
    counts.operand_reads += reads[first].size();
    for (size_t i = 0; i < reads[first].size(); ++i) counts.bank_conflicts += conflicts_of(first, i);
  }
  for (auto& log : reads) log.clear();
}

}  // namespace emulator
