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
    assign_rows(params, task);
    if (task.tiles.size() == 0) return finish_without_keys(task);
    // Where no second panel needs K, V takes its place, so that less passes through the L1 cache.
    WideRow* const v_buffer = task.packed_rows.size() <= kPanelRows ? k_buffer_ : v_buffer_;
    prepare_tile(params, task, task.tiles.begin, max_page_table_idx);
    look_ahead_to_rows(params.q);

    for (int index = task.tiles.begin; index < task.tiles.end; ++index) {
      prepare_tile(params, task, index + 1, max_page_table_idx);
      const KeyTile& tile = tiles_[index % 2];
      for (Panel* panel = panels_; panel < panels_end_; ++panel) {
        const bool starts_head = panel->rows.packed.begin == task.packed_rows.begin;
        const KeySpan keys = tile.keys.trimmed_to(panel->rows.seen_by_any);
        const int skipped = keys.first - tile.keys.first;

        if (starts_head) k_.load(tile.k, panel->rows.kv_head, k_buffer_, look_ahead_);
        if (index == task.tiles.begin) panel->start(scratch_, look_ahead_);  // late, to hide the wait for q
        if (keys.count > 0) compute_probabilities(params, *panel, keys, skipped);
        if (starts_head) v_.load(tile.v, panel->rows.kv_head, v_buffer, look_ahead_);
        if (keys.count > 0) panel->accumulate(scores_, v_.from(skipped), keys.count, look_ahead_);
      }
      look_ahead_.restart();
    }
    finish_panels(task);
  }

 private:
  void compute_probabilities(const PrefillParams& params, Panel& panel, KeySpan keys, int skipped) {
    long_sums_of(panel).before_tile(panel, scratch_);
    panel.score(k_.from(skipped), keys.count, scores_, look_ahead_);
    if (params.soft_cap > 0) panel.cap(scores_, keys.count);
    if (params.alibi_slopes.data) panel.add_alibi(scores_, keys);
    if (params.batch.mask_indptr.present) apply_custom_mask(panel.rows, keys, scores_);
    apply_window(panel.rows, keys, scores_);
    panel.update_softmax(scores_, keys.count);
  }

  // Reads a tile's page ids and queues its data for prefetching. After the last tile comes the output.
  void prepare_tile(const PrefillParams& params, const Task& task, int index,
                    MaxPageTableIdx max_page_table_idx) {
    if (index == task.tiles.end) return look_ahead_to_rows(params.out);
    const KeySpan keys{key_tiles(params, task).first_key(index), task.tile_keys};
    KeyTile& tile = tiles_[index % 2];
    tile.locate(params, task.request, keys.trimmed_to(visible_keys(params, task)), max_page_table_idx);
    tile.k.look_ahead_to(task.kv_heads, look_ahead_);
    tile.v.look_ahead_to(task.kv_heads, look_ahead_);
  }

  void look_ahead_to_rows(const RowsView& view) {
    for (const Panel* panel = panels_; panel < panels_end_; ++panel) {
      panel->rows.look_ahead_to(view, look_ahead_);
    }
  }

  void assign_rows(const PrefillParams& params, const Task& task) {
    panels_end_ = panels_;
    for (int head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
      for (int row = task.packed_rows.begin; row < task.packed_rows.end; ++panels_end_) {
        const Range packed{row, row + smaller(kPanelRows, task.packed_rows.end - row)};
        panels_end_->rows = PanelRows(params, task.request, head, packed);
        long_sums_of(*panels_end_).start();
        row = packed.end;
      }
    }
  }

  void finish_without_keys(const Task& task) {
    for (Panel* panel = panels_; panel < panels_end_; ++panel) panel->start(scratch_, look_ahead_);
    finish_panels(task);
  }

  void finish_panels(const Task& task) {
    for (const Panel* panel = panels_; panel < panels_end_; ++panel) {
      long_sums_of(*panel).for_each_result(*panel, scratch_, FinishRow{task});
    }
    // Whichever part finishes last joins them all.
    if (!task.split || --task.split->running > 0) return;
    for (const Panel* panel = panels_; panel < panels_end_; ++panel) {
      for (int row = 0; row < panel->rows.count(); ++row) join_parts(task, panel->rows, row);
    }
  }

  LongSums& long_sums_of(const Panel& panel) { return long_sums_[&panel - panels_]; }

  Panel panels_[kMaxPanelsPerTask];
  LongSums long_sums_[kMaxPanelsPerTask];
  Panel* panels_end_;
  KeyTile tiles_[2];  // this one and the next
  LookAhead look_ahead_;
  typename Panel::Operand k_, v_;
  typename Panel::Scores scores_;
  alignas(64) WideRow scratch_[kLanes];
  // A GEMM's last block may read rows past the tile's end. Their scores are never used.
  alignas(64) WideRow k_buffer_[kLargeTileKeys + 16], v_buffer_[kLargeTileKeys];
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
  if (packed_rows(params, task.request) <= ShortPanel::kMaxRows) {
    pipeline_of_this_thread<ShortPanel>().run(params, task, max_page_table_idx);
  } else {
    pipeline_of_this_thread<TallPanel>().run(params, task, max_page_table_idx);
  }
}
