// The batch's requests, in order. Another thread may have refilled the index tensors since they were
// validated, so each request is judged again as it is read, and the kernel works from that copy alone.
#pragma once

#include "cpu/task.h"
#include "error.h"

namespace fmha::cpu {

class RequestReader {
 public:
  explicit RequestReader(const PrefillParams& params) : params_(params) {}

  bool is_done() const { return next_index_ == params_.batch.requests; }

  Request next() {
    const Request request = read_request<HostAddress>(params_, next_index_++);
    if (request.index == 0) rows_ = {request.first_row, request.first_row};
    FMHA_REQUIRE(request.fault == Fault::none && request.first_row == rows_.end, "request ", request.index,
                 ": an index tensor changed during the call, so the results are incomplete");
    rows_.end += request.q_len;
    return request;
  }

  // Those of the requests so far.
  Range rows() const { return rows_; }

 private:
  const PrefillParams& params_;
  int next_index_ = 0;
  Range rows_{};
};

}  // namespace fmha::cpu
