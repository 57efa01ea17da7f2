// The one reader of the page table.
#pragma once

#include "core/params.h"

namespace fmha {

// The last entry of a request's table that may be read. It has its own type and no default, so a
// caller who forgets it, or passes another integer in its place, does not compile.
class MaxPageTableIdx {
 public:
  // With no keys the bound is 0 but there may be no entry 0: such a table is never read.
  FMHA_INLINE static MaxPageTableIdx of(uint32_t kv_len, Divisor page_size) {
    return MaxPageTableIdx(kv_len == 0 ? 0 : page_size.divide(kv_len - 1));
  }

  FMHA_INLINE uint32_t value() const { return value_; }

 private:
  FMHA_INLINE explicit MaxPageTableIdx(uint32_t value) : value_(value) {}
  uint32_t value_;
};

// The slot that the table names for a key. The page id is as found: test it with `in_pool`.
struct TableEntry {
  RawIndex page;
  uint32_t token;
};

// `key` may lie past the request's end, as look-ahead does; the entry is then meaningless.
template <class Address>
FMHA_DEVICE TableEntry read_page_table(const PrefillParams& params, int64_t table_offset, uint32_t key,
                                       MaxPageTableIdx max_page_table_idx) {
  const IndexView& table = params.batch.page_table;
  const uint32_t wanted = params.cache.page_size.divide(key);
  const uint32_t index = smaller(wanted, max_page_table_idx.value());
  return {table.load_raw(Address(table.data) + table_offset + index * table.stride),
          key - wanted * params.cache.page_size.value()};
}

FMHA_INLINE bool in_pool(const PagedCache& cache, int64_t page) {
  return uint64_t(page) < uint64_t(cache.pages);
}

}  // namespace fmha
