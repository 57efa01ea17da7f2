#include "streams.h"

#include "calls.h"
#include "floating_point_mode.h"
#include "gpus.h"
#include "memory.h"

namespace stand_in {

std::deque<Stream>& Stream::all() {
  static auto& streams = *new std::deque<Stream>;
  while (streams.size() < gpus().size()) streams.emplace_back(streams.size());
  return streams;
}

Stream& Stream::create(int device) { return all().emplace_back(device); }
Stream& Stream::of(void* handle) { return handle ? *static_cast<Stream*>(handle) : all()[current_device]; }

void Stream::synchronize_device(int device) {
  for (Stream& stream : all()) {
    if (stream.device == device) stream.synchronize();
  }
}

void Stream::enqueue(Work work) {
  capture ? capture->push_back(std::move(work)) : pending_.push_back(std::move(work));
}

void Stream::run_until(uint64_t position) {
  if (has_reached(position)) return;
  const DeviceAccess access;
  const fmha::DefaultFloatingPointMode mode;  // a GPU knows nothing of the waiting thread's
  for (; !has_reached(position); ++done_) {
    if (device_fault == Error::none) pending_.front()();
    pending_.pop_front();
  }
}

void Stream::synchronize() {
  require(!capture, Error::capture_unsupported);
  run_until(end());
}

void Event::record(Stream& on) {
  time = std::make_shared<Clock::time_point>();
  on.enqueue([time = time] { *time = Clock::now(); });
  stream = &on;
  position = on.end();
}

void Event::synchronize() const {
  if (stream) stream->run_until(position);
}

}  // namespace stand_in
