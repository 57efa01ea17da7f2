// Split-KV: joins, by their log-sum-exp, the tasks that share rows but not keys.
#pragma once

#include "cpu/vector/long_sums.h"

inline size_t split_index(const Task& task, int part, const PanelRows& rows, int row) {
  const size_t head = size_t(part) * task.kv_heads.size() + (rows.kv_head - task.kv_heads.begin);
  return head * task.packed_rows.size() + (rows.packed.begin - task.packed_rows.begin + row);
}

// Writes a row's result, or keeps it for `join_parts`.
struct FinishRow {
  const Task& task;

  void operator()(const PanelRows& rows, int row, SoftmaxState state, const float* pv) const {
    if (!task.split) return rows.write_result(row, state, pv);
    const size_t index = split_index(task, task.part, rows, row), channels = rows.params->out.channels;
    task.split->states[index] = state;
    std::copy_n(pv, channels, &task.split->values[index * channels]);
  }
};

// In the order of the parts, whichever finished last.
inline void join_parts(const Task& task, const PanelRows& rows, int row) {
  const SplitResults& split = *task.split;
  const int channels = rows.params->out.channels;
  RowTotal total(channels);
  for (int part = 0; part < split.parts; ++part) {
    const size_t index = split_index(task, part, rows, row);
    total.add(split.states[index], &split.values[index * channels]);
  }
  WideRow values = {};
  rows.write_result(row, total.rounded(values), values);
}
