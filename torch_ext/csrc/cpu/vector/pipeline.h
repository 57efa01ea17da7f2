// Flash attention for one task, over either kind of panel.
#pragma once

#include "cpu/vector/masks.h"
#include "cpu/vector/short_panel.h"
#include "cpu/vector/splits.h"
#include "cpu/vector/tall_panel.h"

template <class Panel>
class Pipeline {
 public:
  void run(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx) {
    start_panels(params, task);
    const VisibleKeys visible = visible_keys(params, task);
    const KeyTiles tiles = key_tiles(params, task);
    const PagedCache& cache = params.cache;
    for (int index = task.tiles.begin; index < task.tiles.end; ++index) {
      const KeySpan keys = KeySpan{tiles.first_key(index), task.tile_keys}.trimmed_to(visible);
      tile_.locate(params, task.request, keys, max_page_table_idx);
      Panel* panel = panels_;
      for (int head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
        widen_tile({cache.k, cache.k_descale, task.request.index, head}, tile_, k_);
        widen_tile({cache.v, cache.v_descale, task.request.index, head}, tile_, v_);
        for (; panel < panels_ + panel_count_ && panel->rows.kv_head == head; ++panel) attend(params, *panel);
      }
    }
    finish_panels(task);
  }

 private:
  void attend(const PrefillParams& params, Panel& panel) {
    const KeySpan keys = tile_.keys.trimmed_to(panel.rows.seen_by_any());
    if (keys.count == 0) return;
    const int skipped = keys.first - tile_.keys.first;
    panel.score(k_ + skipped, keys.count, scores_);
    if (params.soft_cap > 0) panel.cap(scores_, keys.count);
    if (params.alibi_slopes.data) panel.add_alibi(scores_, keys);
    if (params.batch.mask_indptr.present) apply_custom_mask(panel.rows, keys, scores_);
    apply_window(panel.rows, keys, scores_);
    panel.update_softmax(scores_, keys.count);
    panel.accumulate(scores_, v_ + skipped, keys.count);
  }

  void start_panels(const PrefillParams& params, const Task& task) {
    panel_count_ = 0;
    for (int head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
      for (int row = task.packed_rows.begin; row < task.packed_rows.end;) {
        const Range packed{row, row + smaller(kPanelRows, task.packed_rows.end - row)};
        panels_[panel_count_++].start({&params, &task.request, head, packed}, k_);
        row = packed.end;
      }
    }
  }

  void finish_panels(const Task& task) {
    for (const Panel* panel = panels_; panel < panels_ + panel_count_; ++panel) {
      const WideRow* values = panel->weighted_values(k_);
      for (int row = 0; row < panel->rows.count(); ++row) {
        if (task.split) {
          save_part(task, panel->rows, row, panel->state(row), values[row]);
        } else {
          panel->rows.write_result(row, panel->state(row), values[row]);
        }
      }
    }
    if (!task.split || --task.split->running > 0) return;
    for (const Panel* panel = panels_; panel < panels_ + panel_count_; ++panel) {
      for (int row = 0; row < panel->rows.count(); ++row) join_parts(task, panel->rows, row);
    }
  }

  Panel panels_[kMaxPanelsPerTask];
  int panel_count_;
  KeyTile tile_;
  typename Panel::Scores scores_;
  // A product's last block may read rows past the tile's end. Their scores are never used.
  alignas(64) WideRow k_[kLargeTileKeys + 16], v_[kLargeTileKeys];
};

// All the scratch memory: each thread keeps its own from call to call.
template <class Panel>
Pipeline<Panel>& pipeline_of_this_thread() {
  thread_local std::unique_ptr<Pipeline<Panel>> pipeline;
  if (!pipeline) pipeline.reset(new Pipeline<Panel>());
  return *pipeline;
}

// The choice of panel follows from the request alone, as batch invariance demands.
void run_task(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx) {
  if (task.request.q_len * int(params.group.value()) <= ShortPanel::kMaxRows) {
    pipeline_of_this_thread<ShortPanel>().run(params, task, max_page_table_idx);
  } else {
    pipeline_of_this_thread<TallPanel>().run(params, task, max_page_table_idx);
  }
}
