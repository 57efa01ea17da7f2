// The batch's rows, in order. Another thread may have refilled the index tensors since they were
// validated, so each request is judged again as it is read, and the kernel works from that copy alone.
#pragma once

#include "cpu/task.h"
#include "error.h"

namespace fmha::cpu {

class RequestReader {
 public:
  explicit RequestReader(const PrefillParams& params) : params_(params) {}

  bool is_done() const { return !has_rows_left() && next_index_ == params_.batch.requests; }

  // The next packed rows that can share a tile, and at most `most`. A request without rows gives none.
  Range next_rows(int most) {
    if (!has_rows_left()) read_next_request();
    if (!has_rows_left()) return {};
    const int first = next_row_, sharing = rows_sharing_keys(params_, request_);
    next_row_ += smaller(sharing - first % sharing, most);
    return {first, next_row_};
  }

  // Whose rows those were.
  const Request& request() const { return request_; }

  // Those of the requests so far.
  Range rows() const { return rows_; }

 private:
  bool has_rows_left() const { return next_row_ < int(packed_rows(params_, request_)); }

  void read_next_request() {
    request_ = read_request<HostAddress>(params_, next_index_++);
    next_row_ = 0;
    if (request_.index == 0) rows_ = {request_.first_row, request_.first_row};
    FMHA_REQUIRE(request_.fault == Fault::none && request_.first_row == rows_.end &&
                     params_.attn_mask.fits(request_.q_len, request_.kv_len),
                 "request ", request_.index,
                 ": an index tensor changed during the call, so the results are incomplete");
    rows_.end += request_.q_len;
  }

  const PrefillParams& params_;
  Request request_{};
  int next_index_ = 0, next_row_ = 0;
  Range rows_{};
};

}  // namespace fmha::cpu
