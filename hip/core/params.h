// What each op tells its kernels: plain data, passed by value, with shapes and options already
// checked. The values inside the tensors are not checked, and may be anything.
#pragma once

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

struct Window {
  int64_t left, right;  // kNoWindow if unbounded; `right` is 0 if causal
  int64_t sink_tokens;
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
  int32_t num_splits;
  int64_t max_seqlen_q_hint, max_seqlen_k_hint;  // 0 if unknown; may be wrong
};

struct AppendParams {
  RowsView k, v;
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
