// Reads a row's entries in `key_spans` and `key_indices`. Any value in them is legal.
#pragma once

#include "core/visibility.h"

namespace fmha {

// The part of a token's span that lies within its request. `token` counts from the request's first.
template <class Address>
FMHA_DEVICE KeyRange read_span(const PrefillParams& params, const Request& request, int token) {
  const IndexView& firsts = params.key_spans.firsts;
  if (!firsts.present) return {};
  const Address entry = Address(firsts.data) + (int64_t{request.first_row} + token) * firsts.stride;
  const int64_t first = firsts.value(firsts.load_raw(entry));
  const int64_t last = firsts.value(firsts.load_raw(entry + params.key_spans.last_offset));
  return {uint32_t(clamped<int64_t>(first, 0, request.kv_len)),
          uint32_t(clamped<int64_t>(last, -1, int64_t{request.kv_len} - 1) + 1)};
}

// Beyond every request, so that no row sees it.
constexpr uint32_t kNoKey = UINT32_MAX;

// A token's list for one KV head, with its blocks spelled out: each index has a key or `kNoKey`.
// A GPU's loop loads the fields of `View` again each time, unless that is a copy.
template <class Address, class View = const KeyListsView&>
class KeyList {
 public:
  FMHA_DEVICE KeyList(const PrefillParams& params, const Request& request, int token, int kv_head)
      : lists_(params.key_lists),
        offset_((int64_t{request.first_row} + token) * lists_.row_stride + kv_head * lists_.head_stride),
        kv_len_(request.kv_len),
        block_size_(block_size_in(params, request)) {}

  FMHA_INLINE static uint32_t length(const PrefillParams& params, const Request& request) {
    return params.key_lists.entries * block_size_in(params, request);
  }

  // `index` may lie past the list's end, as a prefetch's does.
  FMHA_DEVICE uint32_t key_at(uint32_t index) const {
    return index < lists_.entries * block_size_ ? key_at(index, load_entry(entry_address(index))) : kNoKey;
  }

  // The parts of that, for a GPU, which loads entries ahead. The list must not be empty.
  FMHA_DEVICE Address entry_address(uint32_t index) const {
    const uint32_t entry = smaller(entry_of(index), lists_.entries - 1);
    return Address(lists_.blocks.data) + offset_ + entry * lists_.blocks.stride;
  }

  FMHA_DEVICE RawIndex load_entry(Address address) const { return lists_.blocks.load_raw(address); }

  // `index` lies within the list.
  FMHA_DEVICE uint32_t key_at(uint32_t index, RawIndex entry) const {
    const uint64_t block = lists_.blocks.value(entry);
    const uint32_t key = block < kv_len_ ? uint32_t(block) : kNoKey;
    if (!FMHA_RARELY(block_size_ != 1)) return key;
    // In 64 bits, so that kNoKey stays beyond the request.
    const uint64_t wide_key = uint64_t{key} * block_size_ + index % block_size_;
    return wide_key < kv_len_ ? uint32_t(wide_key) : kNoKey;
  }

 private:
  // A block longer than the request names the same keys as one of the request's length, at less cost. But
  // they lie at other indices and are summed in another order, which `batch_invariant` forbids.
  FMHA_INLINE static uint32_t block_size_in(const PrefillParams& params, const Request& request) {
    const uint32_t size = params.key_lists.block_size;
    return params.batch_invariant && request.kv_len > 0 ? size : smaller(size, request.kv_len);
  }

  FMHA_INLINE uint32_t entry_of(uint32_t index) const {
    return FMHA_RARELY(block_size_ != 1) ? index / block_size_ : index;
  }

  View lists_;
  int64_t offset_;
  uint32_t kv_len_, block_size_;
};

}  // namespace fmha
