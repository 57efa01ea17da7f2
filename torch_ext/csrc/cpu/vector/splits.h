// Joins, by their log-sum-exp, the tasks that share rows but not keys: those of split-KV and shared prefixes.
#pragma once

#include "cpu/vector/accumulator_flush.h"

inline size_t split_index(const Task& task, int part, const PanelRows& rows, int row) {
  const size_t head = size_t(part) * task.kv_heads.size() + (rows.kv_head - task.kv_heads.begin);
  return head * task.packed_rows.size() + (rows.packed.begin - task.packed_rows.begin + row);
}

// Whether a row's P.V may show that its GEMMs have less range than fp32. bf16's flush subnormals, and int16's
// the values below 2^-114, which is nothing beside a larger result. One infinity in V costs int16's all
// channels.
inline bool is_out_of_range(const float* pv, int channels) {
  constexpr float kLeast = 0x1p-80f;
  // Not `std::all_of`: that stays SSE code, and calling it between AVX-512 instructions stalls Intel's cores.
  int channel = 0;
  while (channel < channels && std::abs(pv[channel]) < kLeast) ++channel;
  return channel == channels || !std::isfinite(pv[channel]);
}

// Takes a row's result over all the keys after its shared prefix.
inline void write_row(const Task& task, const PanelRows& rows, int row, SoftmaxState state, const float* pv) {
  if (!task.prefix) return rows.write_result(row, state, pv);
  const auto index_from = [&](size_t first_row) {
    return (first_row + rows.token(row)) * rows.params->heads + rows.head(row);
  };
  if (task.results_to_keep) return task.results_to_keep->store(index_from(task.request.first_row), state, pv);
  RowTotal total(rows.params->out.channels);
  for (const int first_row : task.prefix->first_rows) total.add(*task.prefix->results, index_from(first_row));
  total.add(state, pv);
  Fp32Row values = {};
  rows.write_result(row, total.rounded(values), values);
}

// Writes a row's result, or keeps it for `join_parts`.
struct FinishRow {
  const Task& task;
  RowSet* left;  // if the GEMMs have less range than fp32: takes the rows that this may have harmed

  void operator()(const PanelRows& rows, int row, SoftmaxState state, const float* pv) const {
    if (task.only_rows && !(*task.only_rows)[split_index(task, 0, rows, row)]) return;
    if (left && state.sum > 0.0f && is_out_of_range(pv, rows.params->out.channels))
      return void(left->set(split_index(task, 0, rows, row)));
    if (!task.split) return write_row(task, rows, row, state, pv);
    task.split->rows.store(split_index(task, task.part, rows, row), state, pv);
  }
};

// In the order of the parts, whichever finished last.
inline void join_parts(const Task& task, const PanelRows& rows, int row) {
  RowTotal total(rows.params->out.channels);
  for (int part = 0; part < task.split->parts; ++part)
    total.add(task.split->rows, split_index(task, part, rows, row));
  Fp32Row values = {};
  write_row(task, rows, row, total.rounded(values), values);
}
