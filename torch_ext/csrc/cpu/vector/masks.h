// Causal, sliding window, chunk, span and dense masks. They overwrite a hidden key's score, so even a NaN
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

// Rows that read the same entries, as the heads of a token often do, read them once.
template <class Panel>
FMHA_NO_INLINE void apply_dense_mask(const AttnMaskView& mask, const Panel& panel, KeySpan keys,
                                     typename Panel::Scores& scores) {
  const PanelRows& rows = panel.rows;
  for (int first = 0; first < rows.count(); first += kLanes) {
    const char* entries[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int row = smaller(first + i, rows.count() - 1);
      entries[i] = mask.row_at<HostAddress>(rows.request->index, rows.head(row), rows.token(row)).pointer;
      if (first + i == row) BiasRow::prefetch(mask, HostAddress(entries[i]), keys.first, keys.count);
    }
    BiasRow loaded[kLanes];
    const BiasRow* of_row[kLanes];
    bool changes_nothing = true;
    for (int i = 0; i < kLanes; ++i) {
      const bool repeats = i > 0 && entries[i] == entries[i - 1];
      of_row[i] = repeats ? of_row[i - 1] : &loaded[i];
      if (repeats) continue;
      loaded[i].load(mask, HostAddress(entries[i]), keys.first, keys.count);
      changes_nothing = changes_nothing && loaded[i].is_all(0.0f);
    }
    if (!changes_nothing) panel.add_biases(scores, first, of_row, keys.count);
  }
}

template <class Scores>
void apply_attn_mask_to_listed(const PanelRows& rows, const KeyTile& tile, Scores& scores) {
  const AttnMaskView& mask = rows.params->attn_mask;
  for (int row = 0; row < rows.count(); ++row) {
    const auto entries = mask.row_at<HostAddress>(rows.request->index, rows.head(row), rows.token(row));
    for (int key = 0; key < tile.keys.count; ++key) {
      if (tile.listed[key] == kNoKey) continue;
      const float bias = mask.bias_at(entries, tile.listed[key]);
      scores.at(row, key) = with_biases(splat(scores.at(row, key)), splat(bias))[0];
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
    const int64_t position = rows.alibi_position(row);
    for (int key = 0; key < tile.keys.count; ++key)
      scores.at(row, key) -= slope * float(std::abs(position - tile.listed[key]));
  }
}
