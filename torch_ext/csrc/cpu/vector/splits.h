// Split-KV: joins, by their log-sum-exp, the tasks that share rows but not keys.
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

// Writes a row's result, or keeps it for `join_parts`.
struct FinishRow {
  const Task& task;
  RowSet* left;  // if the GEMMs have less range than fp32: takes the rows that this may have harmed

  void operator()(const PanelRows& rows, int row, SoftmaxState state, const float* pv) const {
    if (task.only_rows && !(*task.only_rows)[split_index(task, 0, rows, row)]) return;
    if (left && state.sum > 0.0f && is_out_of_range(pv, rows.params->out.channels))
      return void(left->set(split_index(task, 0, rows, row)));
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
  Fp32Row values = {};
  rows.write_result(row, total.rounded(values), values);
}
