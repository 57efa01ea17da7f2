// Causal, sliding window and custom masks. They overwrite a hidden key's score, so even a NaN there is gone.
#pragma once

#include "cpu/vector/key_tile.h"
#include "cpu/vector/rows.h"

template <class Scores>
void apply_window(const PanelRows& rows, KeySpan keys, Scores& scores) {
  if (rows.seen_by_all.covers(keys.first, keys.count)) return;
  const uint32_t first = keys.first, end = first + keys.count;
  VisibleKeys visible{};
  for (int row = 0; row < rows.count(); ++row) {
    if (row == 0 || rows.token(row) != rows.token(row - 1)) visible = rows.seen_by(row);
    for (uint32_t key = larger(first, visible.sink_end); key < smaller(end, visible.begin); ++key) {
      scores.at(row, key - first) = -kInfinity;
    }
    for (uint32_t key = larger(first, visible.end); key < end; ++key)
      scores.at(row, key - first) = -kInfinity;
  }
}

template <class Scores>
void apply_custom_mask(const PanelRows& rows, KeySpan keys, Scores& scores) {
  const int64_t stride = rows.params->custom_mask_stride;
  for (int row = 0; row < rows.count(); ++row) {
    const int64_t first =
        rows.request->mask_start + int64_t{rows.token(row)} * rows.request->kv_len + keys.first;
    const char* mask = static_cast<const char*>(rows.params->custom_mask) + first * stride;
    for (int key = 0; key < keys.count; ++key) {
      const float choices[] = {-kInfinity, scores.at(row, key)};  // a branch here would be unpredictable
      scores.at(row, key) = choices[mask[key * stride] != 0];
    }
  }
}
