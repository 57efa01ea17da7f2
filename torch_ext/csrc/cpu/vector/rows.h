// Which rows a panel holds, and how they come from q and go to out and lse.
#pragma once

#include "cpu/vector/formats.h"

struct PanelRows {
  const PrefillParams* params;
  const Request* request;
  int kv_head;
  Range packed;

  int count() const { return packed.size(); }
  int token(int row) const { return params->group.divide(packed.begin + row); }
  int head(int row) const {
    return (kv_head - token(row)) * int(params->group.value()) + (packed.begin + row);
  }
  int64_t position(int row) const { return request->first_position + token(row); }

  VisibleKeys seen_by(int row) const {
    return visible_to_any(params->window, *request, token(row), token(row));
  }
  VisibleKeys seen_by_any() const {
    return visible_to_any(params->window, *request, token(0), token(count() - 1));
  }
  VisibleKeys seen_by_all() const {
    return visible_to_all(params->window, *request, token(0), token(count() - 1));
  }

  // In base 2, like the scores.
  float alibi_slope(int row) const {
    return kLog2e * load<float>(params->alibi_slopes.at<HostAddress>(request->index, head(row)));
  }

  // The scale moves into q, so a score is never a product that could be fused with subtracting the maximum,
  // and its sign needs no care. Scores come out in base 2, unless a soft cap is still to come.
  void read_query(int row, float* destination) const {
    const RowsView& q = params->q;
    const float factor = params->softmax_scale * (params->soft_cap > 0 ? 1.0f : kLog2e) *
                         params->q_descale.of_request<HostAddress>(request->index, kv_head);
    const char* source = q.at<HostAddress>(request->first_row + token(row), head(row)).pointer;
    run_for_type<WidenRow>(q.type, source, q.channels, factor, destination);
  }

  void write_result(int row, SoftmaxState state, const float* weighted_values) const {
    const int out_row = request->first_row + token(row), out_head = head(row);
    const HeadsView& sinks = params->sink_logits;
    const RowResult result =
        finish_row(state, sinks.data ? load<float>(sinks.at<HostAddress>(0, out_head)) : -kInfinity);
    const RowsView& out = params->out;
    char* destination = const_cast<char*>(out.at<HostAddress>(out_row, out_head).pointer);
    if (state.sum == 0.0f) {
      std::memset(destination, 0, out.channels * element_size(out.type));
    } else {
      narrow_row(weighted_values, out.channels, result.normalizer, out.type, destination);
    }
    if (params->lse.data) store(params->lse.at<HostAddress>(out_row, out_head), result.lse);
  }
};
