// Keeps a long row's sums from drifting. A term that is added to an fp32 sum of a million others loses
// most of its digits, so a panel sums only a segment of keys, and the segments are joined in fp64.
#pragma once

#include "cpu/vector/rows.h"

// Within a segment each sum is rounded this often, which can cost 2^-18 of it.
constexpr int kTilesPerSegment = 64;

// One row's softmax over several ranges of keys: segments, splits, or shared prefixes.
class RowTotal {
 public:
  explicit RowTotal(int channels) : values_(channels) {}

  void add(SoftmaxState part, const float* pv) {
    const float max = larger(max_, part.max);
    const double row_max = safe_row_max(max);
    const double decay = std::exp2(max_ - row_max), part_decay = std::exp2(part.max - row_max);
    max_ = max;
    sum_ = sum_ * decay + part.sum * part_decay;
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = values_[i] * decay + pv[i] * part_decay;
  }

  void add(const PartialRows& parts, size_t row) { add(parts.state(row), parts.pv(row)); }

  SoftmaxState rounded(float* pv) const {
    std::copy(values_.begin(), values_.end(), pv);
    return {max_, float(sum_)};
  }

 private:
  float max_ = -kInfinity;
  double sum_ = 0;
  std::vector<double> values_;
};

// A panel's earlier segments. They start at fixed key positions, and joining an empty one is exact, so a
// row's bits do not depend on which other rows share its panel or task.
class AccumulatorFlush {
 public:
  void start() {
    segment_ = kNone;
    totals_.clear();
  }

  // `tile` counts from key 0.
  template <class Panel>
  void before_tile(int tile, Panel& panel, Fp32Row* scratch) {
    const int previous = std::exchange(segment_, tile / kTilesPerSegment);
    if (previous == segment_ || previous == kNone) return;
    set_aside(panel, scratch);
    panel.clear_sums();
  }

  // As the panel's own, but over all the segments.
  template <class Panel, class Finish>
  void for_each_result(const Panel& panel, Fp32Row* scratch, const Finish& finish) {
    if (totals_.empty()) return panel.for_each_result(scratch, finish);
    set_aside(panel, scratch);
    for (int row = 0; row < panel.rows.count(); ++row) {
      Fp32Row values = {};
      finish(panel.rows, row, totals_[row].rounded(values), values);
    }
  }

 private:
  template <class Panel>
  FMHA_NO_INLINE void set_aside(const Panel& panel, Fp32Row* scratch) {
    totals_.resize(panel.rows.count(), RowTotal(panel.rows.params->out.channels));
    panel.for_each_result(scratch, AddRow{totals_});
  }

  struct AddRow {
    std::vector<RowTotal>& totals;

    void operator()(const PanelRows&, int row, SoftmaxState state, const float* pv) const {
      totals[row].add(state, pv);
    }
  };

  static constexpr int kNone = -1;

  int segment_;
  std::vector<RowTotal> totals_;
};
