// Lets Ctrl-C stop a long call on the host.
//
// Python runs a signal's handler only between two of its own instructions. So a call on the main thread runs
// the handlers itself, ten times a second. If one raises, all the call's threads stop, and Python raises that
// exception as soon as the op returns. The op cannot throw it, since torch would make it a RuntimeError.
#pragma once

#include <atomic>
#include <cstdint>

namespace fmha {

class InterruptibleCall {
 public:
  struct Interrupted {};

  // While it lives, this thread works for `call`, which may be null.
  class Scope {
   public:
    explicit Scope(InterruptibleCall* call);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    InterruptibleCall* const outer_;
  };

  InterruptibleCall();

  // The one that this thread works for, or null.
  static InterruptibleCall* current();

  bool is_caller() const;
  bool is_interrupted();

 private:
  const void* const caller_;
  int64_t next_check_ms_;
  std::atomic<bool> interrupted_{false};
};

// Throws to `run_interruptibly`. It takes a few nanoseconds, unless it runs the handlers. They may do
// anything, and even call our ops.
void stop_if_interrupted();

template <class Work>
void run_interruptibly(const Work& work) {
  InterruptibleCall call;
  const InterruptibleCall::Scope scope(&call);
  try {
    work();
  } catch (InterruptibleCall::Interrupted) {
    // The handler's exception is pending, so Python never sees the unfinished results.
  }
}

}  // namespace fmha
