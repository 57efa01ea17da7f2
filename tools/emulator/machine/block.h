// Runs one block at a time, a fiber per lane, and judges its barriers and collectives (synccheck).
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

// As a default argument, this is the caller's place in the kernel source.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
  std::string spell() const;
};

constexpr int kMaxThreads = 512, kMaxWarps = 16;

struct Launch {
  std::string kernel;
  int threads, warp_lanes, shared_bytes;
  std::function<void(uint32_t block)> body;
};

// Throws std::runtime_error with the first finding.
void run_block(const Launch& launch, uint32_t block);

struct Position {
  uint32_t block;
  int thread, warp_lanes;

  int lane() const { return thread & (warp_lanes - 1); }
  int warp() const { return thread >> __builtin_ctz(warp_lanes); }
};

inline Position running;

// Ends the launch with a finding about the running lane.
[[noreturn]] void report(const char* check, Site site, const std::string& problem);

void block_barrier(Site site);

// Waits for the whole warp; the last lane to come calls `execute` with every lane's operands.
void warp_collective(Site site, void* operands, void (*execute)(void* const* lanes, Site site));

template <class Operands>
void collective(Operands& operands, Site site) {
  warp_collective(site, &operands, [](void* const* lanes, Site site) {
    Operands::execute(reinterpret_cast<Operands* const*>(lanes), site);
  });
}

// For waits with a condition of their own: sleeps until another lane calls `wake` with this `reason`.
void sleep_on(const void* reason, Site site);
void wake(const void* reason);

}  // namespace emulator
