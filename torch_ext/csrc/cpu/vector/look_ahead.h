// Prefetches what comes next, a little at a time. Rows of a paged cache are too scattered for the
// processor's own prefetcher, and a burst of requests would stall the arithmetic that should hide them.
#pragma once

class LookAhead {
 public:
  // Asks for whatever is left, and starts a new list.
  void restart() {
    while (next_ < count_ || current_.begin < current_.end) step();
    next_ = count_ = 0;
  }

  // A hint only: the bytes are never read, and what does not fit on the list is dropped.
  FMHA_ALWAYS_INLINE void add(const char* address, int64_t bytes) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(address);
    if (count_ > next_ && runs_[count_ - 1].end == begin) {
      runs_[count_ - 1].end += bytes;
    } else if (count_ < kCapacity) {
      runs_[count_++] = {begin, begin + bytes};
    }
  }

  // The more arithmetic a byte gets, the less often its loop calls this.
  FMHA_ALWAYS_INLINE void step() {
    if (__builtin_expect(current_.begin >= current_.end, 0)) {
      if (next_ == count_) return;
      current_ = runs_[next_++];
    }
    const uintptr_t address = current_.begin;
    current_.begin = address + kStepBytes;
    FMHA_UNROLLED
    for (int offset = 0; offset < kStepBytes; offset += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, kIntoL2);
    }
  }

  // For a loop that waits on memory and reads `kBytes` a turn. Asking faster than it reads would fill
  // the processor's queue early in a tile, and leave memory idle for the rest.
  template <int kBytes>
  FMHA_ALWAYS_INLINE void keep_pace(uint64_t turn) {
    if (turn % larger(kStepBytes / kBytes, 1) == 0) step();
  }

 private:
  static constexpr int kLineBytes = 64, kStepBytes = 128, kCapacity = 1024, kIntoL2 = 2;

  struct Run {
    uintptr_t begin, end;
  };

  Run current_;
  int next_, count_;
  Run runs_[kCapacity];
};
