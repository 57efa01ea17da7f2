// Streams, events and graphs. Work runs as late as is legal, when the host waits for it, so work on
// the wrong stream gives a wrong result, and a wait shows as work that is no longer pending.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace stand_in {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

// Streams never order each other, like those of torch's pool.
class Stream {
 public:
  const int device;
  std::unique_ptr<Graph> capture;  // while it exists, work goes there and does not run
  uint64_t capture_id = 0;

  explicit Stream(int device) : device(device) {}

  static Stream& create(int device);

  // A null handle is the current device's default stream.
  static Stream& of(void* handle);

  // Default streams run first.
  static void synchronize_device(int device);

  void enqueue(Work work);
  void run_until(uint64_t position);
  void synchronize();

  uint64_t end() const { return done_ + pending_.size(); }
  bool has_reached(uint64_t position) const { return done_ >= position; }

 private:
  // The default streams come first, in the order of their devices.
  static std::deque<Stream>& all();

  std::deque<Work> pending_;
  uint64_t done_ = 0;
};

struct Event {
  using Clock = std::chrono::steady_clock;

  Stream* stream = nullptr;  // until it is recorded
  uint64_t position = 0;
  std::shared_ptr<Clock::time_point> time;

  void record(Stream& on);
  bool has_happened() const { return !stream || stream->has_reached(position); }
  void synchronize() const;
};

}  // namespace stand_in
