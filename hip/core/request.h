// Reads one request's metadata and judges it. The CPU raises on a fault; a GPU writes NaN.
//
// The caller may be refilling the index tensors meanwhile. So a Request is made only of values that were
// read once and then checked, and kernels work from it alone.
#pragma once

#include "core/limits.h"
#include "core/params.h"

namespace fmha {

enum class Fault {
  none,
  rows,
  kv_indptr,
  last_page_len,
  length_range,
  table_too_short,
  mask_length,
  q_offset
};

struct Request {
  int32_t index;
  int32_t first_row, q_len;
  uint32_t kv_len;         // 0 after a fault, so that nothing is read
  int64_t first_position;  // where row 0 stands among the keys
  int64_t table_offset;    // of its first entry, in bytes
  int64_t mask_start;
  Fault fault;
  int64_t faulty_value;
};

// One for each token and query head of a KV head.
FMHA_INLINE uint32_t packed_rows(const PrefillParams& params, const Request& request) {
  return request.q_len * params.group.value();
}

// Where ALiBi's distances count from. A row outside its keys moves to the nearest, since a huge bias would
// swallow the scores. Not under `batch_invariant`, where a row's bits must not depend on its request's
// length.
FMHA_INLINE int64_t alibi_position(const Request& request, int token, bool batch_invariant) {
  const int64_t position = request.first_position + token;
  return batch_invariant ? position : clamped<int64_t>(position, 0, int64_t{request.kv_len} - 1);
}

// What that move has added to each of the row's scores.
FMHA_INLINE float alibi_shift(const Request& request, int token, bool batch_invariant, float slope) {
  const float moved = float(request.first_position + token - alibi_position(request, token, batch_invariant));
  return slope * (moved < 0 ? -moved : moved);
}

namespace detail {

// An entry is to blame if it is out of range, or lies outside neighbours that agree with each other.
template <class Address>
FMHA_DEVICE bool is_bad_indptr_entry(const BatchLayout& batch, int index, int64_t value) {
  const int64_t before = index > 0 ? batch.kv_indptr.at<Address>(index - 1) : 0;
  const int64_t after = index < batch.requests ? batch.kv_indptr.at<Address>(index + 1) : batch.table_entries;
  return value < 0 || value > batch.table_entries || (before <= after && (value < before || value > after));
}

FMHA_INLINE Request with_fault(Request request, Fault fault, int64_t value) {
  request.fault = fault;
  request.faulty_value = value;
  return request;
}

}  // namespace detail

template <class Address>
FMHA_DEVICE Request read_request(const PrefillParams& params, int index) {
  using detail::with_fault;
  const BatchLayout& batch = params.batch;
  const int64_t page_size = params.cache.page_size.value();

  Request request{};
  request.index = index;
  const int64_t first_row = batch.cu_seqlens_q.at<Address>(index);
  const int64_t end_row = batch.cu_seqlens_q.at<Address>(index + 1);
  if (first_row < 0 || first_row > end_row || end_row > batch.rows)
    return with_fault(request, Fault::rows, 0);
  request.first_row = int32_t(first_row);
  request.q_len = int32_t(end_row - first_row);

  int64_t entries = batch.table_entries;
  request.table_offset = index * batch.table_row_stride;
  if (batch.kv_indptr.present) {
    const int64_t begin = batch.kv_indptr.at<Address>(index);
    const int64_t end = batch.kv_indptr.at<Address>(index + 1);
    if (detail::is_bad_indptr_entry<Address>(batch, index, begin)) {
      return with_fault(request, Fault::kv_indptr, begin);
    }
    if (detail::is_bad_indptr_entry<Address>(batch, index + 1, end) || end < begin) {
      return with_fault(request, Fault::kv_indptr, end);
    }
    entries = end - begin;
    request.table_offset = begin * batch.page_table.stride;
  }
  // More entries than this already make too long a request, and their product could overflow.
  const int64_t capacity = smaller(entries, kMaxKeysPerRequest + 2) * page_size;

  int64_t kv_len = capacity;
  if (batch.seqlens_k.present) {
    kv_len = batch.seqlens_k.at<Address>(index);
  } else if (batch.kv_last_page_lens.present && entries > 0) {
    const int64_t last = batch.kv_last_page_lens.at<Address>(index);
    if (last < 1 || last > page_size) return with_fault(request, Fault::last_page_len, last);
    kv_len = capacity - page_size + last;
  }
  if (kv_len < 0 || kv_len > kMaxKeysPerRequest) return with_fault(request, Fault::length_range, kv_len);
  if (kv_len > capacity) return with_fault(request, Fault::table_too_short, kv_len);

  if (batch.mask_indptr.present && request.q_len > 0 && kv_len > 0) {
    const int64_t begin = batch.mask_indptr.at<Address>(index);
    const int64_t end = batch.mask_indptr.at<Address>(index + 1);
    // A longer one would be misread: its rows are most likely padded, to the page or to the longest request.
    if (begin < 0 || begin > end || end > batch.mask_entries || end - begin != request.q_len * kv_len) {
      return with_fault(request, Fault::mask_length, kv_len);
    }
    request.mask_start = begin;
  }

  request.first_position = kv_len - request.q_len;
  if (batch.q_offsets.present) {
    const int64_t offset = batch.q_offsets.at<Address>(index);
    if (offset < INT32_MIN || offset > INT32_MAX) return with_fault(request, Fault::q_offset, offset);
    request.first_position = offset;
  }
  request.kv_len = uint32_t(kv_len);
  return request;
}

}  // namespace fmha
