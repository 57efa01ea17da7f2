// One thread's unit of work, and what each instruction set offers to run it.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "core/page_table.h"
#include "core/softmax_state.h"
#include "core/visibility.h"

namespace fmha::cpu {

using std::size_t;

// The query heads of one KV head are packed into rows: packed row i is token i / group, head i % group.
// A panel is the packed rows (GQA: tokens x the query heads of one KV head) that share one pass of the GEMMs.
constexpr int kMaxPanelsPerTask = 8;

// Few rows do little with a tile, so theirs must stay in the L1 cache. Many rows gain from longer sums.
constexpr int kSmallTileKeys = 32, kLargeTileKeys = 96;

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

// The unfinished rows of tasks that differ only in their keys, as [part][KV head][packed row].
struct SplitResults {
  SplitResults(int parts, int rows_per_part, int channels)
      : parts(parts),
        running(parts),
        states(size_t(parts) * rows_per_part),
        values(states.size() * channels) {}

  const int parts;
  std::atomic<int> running;
  std::vector<SoftmaxState> states;
  std::vector<float> values;
};

struct Task {
  Request request;
  Range kv_heads, packed_rows;
  int tile_keys;
  Range tiles;          // as `key_tiles` numbers them
  SplitResults* split;  // null if the task has all the keys of its rows
  int part;
};

inline Range tokens_of(const PrefillParams& params, Range packed_rows) {
  return {int(params.group.divide(packed_rows.begin)), int(params.group.divide(packed_rows.end - 1)) + 1};
}

inline VisibleKeys visible_keys(const PrefillParams& params, const Task& task) {
  const Range tokens = tokens_of(params, task.packed_rows);
  return visible_to_any(params.window, task.request, tokens.begin, tokens.end - 1);
}

inline KeyTiles key_tiles(const PrefillParams& params, const Task& task) {
  return KeyTiles(visible_keys(params, task), task.tile_keys);
}

struct Kernel {
  int panel_rows;
  void (*run)(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx);
};

extern const Kernel kAvx512Kernel, kAvx2Kernel, kPortableKernel;

}  // namespace fmha::cpu
