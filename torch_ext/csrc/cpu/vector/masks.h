// Causal, sliding window, chunk, span and custom masks. They overwrite a hidden key's score, so even a NaN
// there is gone.
#pragma once

#include "cpu/vector/key_tile.h"
#include "cpu/vector/rows.h"

template <class Scores>
void apply_window(const PanelRows& rows, KeySpan keys, Scores& scores) {
  if (rows.seen_by_all.covers(keys.first, keys.count)) return;
  const uint32_t first = keys.first, end = first + keys.count;
  VisibleKeys visible{};
  KeyRange span{};
  for (int row = 0; row < rows.count(); ++row) {
    if (row == 0 || rows.token(row) != rows.token(row - 1))
      visible = rows.seen_by(row), span = rows.span_of(row);
    for (const KeyRange hidden : {KeyRange{larger(first, visible.sink_end), smaller(end, visible.begin)},
                                  KeyRange{larger(first, visible.end), end}}) {
      for (uint32_t key = hidden.begin; key < smaller(hidden.end, span.begin); ++key)
        scores.at(row, key - first) = -kInfinity;
      for (uint32_t key = larger(hidden.begin, span.end); key < hidden.end; ++key)
        scores.at(row, key - first) = -kInfinity;
    }
  }
}

template <class Scores>
void apply_custom_mask(const PanelRows& rows, KeySpan keys, Scores& scores) {
  const int64_t stride = rows.params->custom_mask_stride;
  for (int row = 0; row < rows.count(); ++row) {
    const char* mask = custom_mask_row(*rows.params, *rows.request, rows.token(row)) + keys.first * stride;
    for (int key = 0; key < keys.count; ++key) {
      const float choices[] = {-kInfinity, scores.at(row, key)};  // a branch here would be unpredictable
      scores.at(row, key) = choices[mask[key * stride] != 0];
    }
  }
}

template <class Scores>
void hide_places_without_keys(const PanelRows& rows, const KeyTile& tile, Scores& scores) {
  for (int key = 0; key < tile.keys.count; ++key) {
    for (int row = 0; tile.listed[key] == kNoKey && row < rows.count(); ++row)
      scores.at(row, key) = -kInfinity;
  }
}

// Listed keys have no order for a panel's own ALiBi to follow.
template <class Scores>
void add_alibi_of_listed(const PanelRows& rows, const KeyTile& tile, Scores& scores) {
  for (int row = 0; row < rows.count(); ++row) {
    const float slope = rows.alibi_slope(row);
    const int64_t position = rows.position(row);
    for (int key = 0; key < tile.keys.count; ++key)
      scores.at(row, key) -= slope * float(std::abs(position - tile.listed[key]));
  }
}
