// What each op tells its kernels: plain data, passed by value, with shapes and options already
// checked. The values inside the tensors are not checked, and may be anything.
#pragma once

#include "core/attn_mask.h"
#include "core/divisor.h"
#include "core/views.h"

namespace fmha {

// Wider than any distance between a row and a key, and small enough that sums cannot overflow.
constexpr int64_t kNoWindow = int64_t{1} << 34;

struct PagedCache {
  CacheView k, v;
  DescaleView k_descale, v_descale;
  int64_t pages;
  Divisor page_size;
  int32_t heads;
  // V is the first channels of K's own memory, as in absorbed MLA. They have the same `BlockScaling` in both.
  bool v_inside_k;
  // Where one is used, `k_descale` is absent, and `v_descale` holds at most the call's `out_scale`.
  BlockScaling k_blocks, v_blocks;

  FMHA_INLINE int k_channels() const { return k.channels + k_blocks.tail.channels; }
  FMHA_INLINE int v_channels() const { return v.channels + v_blocks.tail.channels; }
};

// Where each request's rows, keys and mask are.
struct BatchLayout {
  int32_t requests, rows;
  IndexView cu_seqlens_q, seqlens_k, kv_indptr, kv_last_page_lens, q_offsets, mask_indptr;
  IndexView page_table;      // its stride steps from entry to entry
  int64_t table_row_stride;  // of a 2-D table
  int64_t table_entries;     // in one row of a 2-D table, or in all of a 1-D one
  int64_t mask_entries;
};

// `attention_chunk`. A size of 0 means none, and UINT32_MAX is beyond every position.
class Chunks {
 public:
  Chunks() = default;
  Chunks(uint32_t size) : size_(size), divisor_(larger(size, 1u)) {}

  FMHA_INLINE uint32_t size() const { return size_; }

  // 0 without chunks. With no branch and no division, which would take it off NVIDIA's uniform datapath.
  FMHA_INLINE uint32_t start_of(uint32_t position) const { return divisor_.divide_any(position) * size_; }

 private:
  uint32_t size_ = 0;
  Divisor divisor_;
};

struct Window {
  int64_t left, right;  // kNoWindow if unbounded; `right` is 0 if causal
  int64_t sink_tokens;
  Chunks chunks;
};

// `key_spans`
struct KeySpansView {
  IndexView firsts;     // one for each row of q
  int64_t last_offset;  // from a row's first key to its last, in bytes
};

// `key_indices`
struct KeyListsView {
  IndexView blocks;                 // its stride steps from entry to entry
  int64_t row_stride, head_stride;  // the latter is 0 if the KV heads share a list
  uint32_t entries, block_size;     // their product is at most kMaxListedKeys
};

struct PrefillParams {
  RowsView q, out;
  HeadsView lse;  // may be absent
  PagedCache cache;
  BatchLayout batch;
  Window window;
  int32_t heads;
  Divisor group;  // query heads per KV head
  float softmax_scale;
  float soft_cap;  // 0 if none
  DescaleView q_descale;
  HeadsView sink_logits, alibi_slopes;  // may be absent
  const void* custom_mask;              // present if batch.mask_indptr is
  int64_t custom_mask_stride;
  int32_t num_splits;  // 1 if `batch_invariant`
  bool batch_invariant;
  int64_t max_seqlen_q_hint, max_seqlen_k_hint;  // 0 if unknown; may be wrong
  KeySpansView key_spans;
  KeyListsView key_lists;
  AttnMaskView attn_mask;
  const void* out_scale;  // null also where it has taken the place of an absent `v_descale`
};

struct SelectParams {
  // Its q, K and batch, and a causal window unless there are `key_counts`. V has no channels.
  PrefillParams attention;
  HeadsView weights;
  IndexView key_counts;
  int32_t top_k;
  void* out;  // [T, top_k] of int32, contiguous
};

// Of append_kv and quantize_kv. The latter also writes the descales and tails of `k_blocks` and `v_blocks`,
// and `k_descale` and `v_descale` are its global descales.
struct WriteParams {
  RowsView k, v;  // without V, `v` and `cache.v` have no channels
  PagedCache cache;
  IndexView slots;
  int32_t rows;
};

struct MergeParams {
  RowsView outs, out;
  HeadsView lses, lse;
  int64_t outs_part_stride, lses_part_stride;
  int64_t parts;
  int32_t rows, heads;
};

}  // namespace fmha
