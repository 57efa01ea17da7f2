// append_kv and quantize_kv. One thread makes all the writes to a slot's head, in the order of the rows, so
// of two rows with one slot the later always wins.
#include <cstring>

#include "core/append_kv.h"
#include "cpu/instruction_sets.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "interrupts.h"

namespace fmha::cpu {
namespace {

constexpr int kMinRowsForThreads = 16, kRowsPerInterruptCheck = 128;

template <int kBytes>
void scatter(const char* row, int64_t bytes, char* destination, int64_t stride) {
  for (int64_t done = 0; done < bytes; done += kBytes, destination += stride)
    std::memcpy(destination, row + done, kBytes);
}

// Appends to K or to V.
class Appender {
 public:
  Appender(const RowsView& rows, const CacheView& cache, const DescaleView& descale,
           const BlockScaling& blocks)
      : kernels_(*instruction_set().kernel->others),
        rows_(rows),
        cache_(cache),
        descale_(descale),
        blocks_(blocks),
        bytes_(cache.row_bytes()),
        converts_(rows.type != cache.type || descale.data || blocks.descale.data) {}

  void write(int row, Range heads, Slot slot) const {
    const char* source = rows_.at<HostAddress>(row, heads.begin).pointer;
    char* destination =
        static_cast<char*>(cache_.data) + cache_.slot_offset(slot.page, slot.token, heads.begin);
    for (int head = heads.begin; head < heads.end;
         ++head, source += rows_.head_stride, destination += cache_.head_stride) {
      if (!cache_.is_linear()) {
        write_vectorized(source, head, slot, destination);
      } else if (converts_) {
        convert(source, head, slot, destination);
      } else {
        std::memmove(destination, source, bytes_);
      }
    }
  }

 private:
  void write_vectorized(const char* source, int head, Slot slot, char* destination) const {
    char converted[kMaxHeadSize * sizeof(float)];
    if (converts_) convert(source, head, slot, converted);
    const int size = element_size(cache_.type);
    const auto scatter_row = cache_.channel_shift > 0 ? scatter<16>
                             : size == 1              ? scatter<1>
                             : size == 2              ? scatter<2>
                                                      : scatter<4>;
    scatter_row(converts_ ? converted : source, bytes_, destination, cache_.channel_stride);
  }

  void convert(const char* source, int head, Slot slot, char* destination) const {
    float divisors[kMaxHeadSize / 16];
    int group_channels = cache_.channels;
    if (blocks_.descale.data) {
      group_channels = blocks_.group_channels.value();
      for (int group = 0; group * group_channels < cache_.channels; ++group)
        divisors[group] =
            blocks_.descale_of<HostAddress>(slot.page, slot.token, head, 0, group * group_channels);
    } else {
      divisors[0] = descale_.data ? descale_.of_slot<HostAddress>(slot.page, slot.token, head) : 1.0f;
    }
    kernels_.append_row(source, rows_.type, cache_.channels, divisors, group_channels, cache_.type,
                        destination);
  }

  const OtherKernels& kernels_;
  const RowsView rows_;
  const CacheView cache_;
  const DescaleView descale_;
  const BlockScaling& blocks_;
  const int bytes_;
  const bool converts_;
};

// Calls `write(row, index of its slot)` for each row whose slot is in the pool.
template <class Write>
void for_each_written_row(const WriteParams& params, const Write& write) {
  for (int row = 0; row < params.rows; ++row) {
    if (row % kRowsPerInterruptCheck == kRowsPerInterruptCheck - 1) stop_if_interrupted();
    const int64_t index = params.slots.at<HostAddress>(row);
    if (slot_in_pool(params.cache, index)) write(row, index);
  }
}

}  // namespace

// Threads take whole heads.
void append(const WriteParams& params) {
  const PagedCache& cache = params.cache;
  const Appender k(params.k, cache.k, cache.k_descale, cache.k_blocks);
  const Appender v(params.v, cache.v, cache.v_descale, cache.v_blocks);
  const int tasks = params.rows < kMinRowsForThreads ? 1 : smaller(cache.heads, thread_count());
  for_each_in_parallel(tasks, [&](int64_t task) {
    const Range heads = Range{0, cache.heads}.nth_part(task, tasks);
    for_each_written_row(params, [&](int row, int64_t index) {
      const Slot slot = Slot::at(cache, index);
      k.write(row, heads, slot);
      if (cache.v.channels > 0) v.write(row, heads, slot);
    });
  });
}

// Threads take runs of slots, since these caches often have one head, and their descales share cache lines.
void quantize(const WriteParams& params) {
  const OtherKernels& kernels = *instruction_set().kernel->others;
  const PagedCache& cache = params.cache;
  const int tasks = clamped(params.rows / kMinRowsForThreads, 1, thread_count());
  for_each_in_parallel(tasks, [&](int64_t task) {
    for_each_written_row(params, [&](int row, int64_t index) {
      // A multiplicative hash, so that no stride between the slots leaves a thread idle.
      const uint32_t hash = uint32_t(index / kMinRowsForThreads) * 0x9E3779B9u;
      if (int64_t{hash} * tasks >> 32 != task) return;
      const auto [page, token] = Slot::at(cache, index);
      for (int head = 0; head < cache.heads; ++head) {
        kernels.quantize_row(params.k, cache.k, cache.k_descale, cache.k_blocks, row, head, page, token);
        if (cache.v.channels > 0)
          kernels.quantize_row(params.v, cache.v, cache.v_descale, cache.v_blocks, row, head, page, token);
      }
    });
  });
}

}  // namespace fmha::cpu
