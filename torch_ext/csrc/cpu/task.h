// One thread's unit of work, and what each instruction set offers to run it.
#pragma once

#include <atomic>
#include <bitset>
#include <cstddef>
#include <vector>

#include "core/paged_kv.h"
#include "core/softmax_state.h"
#include "core/spans_and_lists.h"

namespace fmha::cpu {

using std::size_t;

// The query heads of one KV head are packed into rows: packed row i is token i / group, head i % group.
// A panel is the packed rows (GQA: tokens x the query heads of one KV head) that share one pass of the GEMMs.
constexpr int kMaxPanelsPerTask = 8, kMaxPanelRows = 48;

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

// Of a task's rows, as [KV head][packed row].
using RowSet = std::bitset<kMaxPanelsPerTask * kMaxPanelRows>;

// Keys are numbered by their positions; with `key_indices`, by their places in the list.
struct Task {
  Request request;
  Range kv_heads, packed_rows;
  SpannedKeys keys;  // that any of its rows may see
  int tile_keys;
  Range tiles;          // as `key_tiles` numbers them
  SplitResults* split;  // null if the task has all the keys of its rows
  int part;
  const RowSet* only_rows = nullptr;  // whose results are wanted, if not all
};

inline bool has_key_lists(const PrefillParams& params) { return params.key_lists.blocks.present; }

// The most packed rows that can share a tile: those of the request, or of one token if each has its own list.
inline int rows_sharing_keys(const PrefillParams& params, const Request& request) {
  return has_key_lists(params) ? params.group.value() : packed_rows(params, request);
}

inline Range tokens_of(const PrefillParams& params, Range packed_rows) {
  return {int(params.group.divide(packed_rows.begin)), int(params.group.divide(packed_rows.end - 1)) + 1};
}

inline SpannedKeys keys_of(const PrefillParams& params, const Request& request, Range packed_rows) {
  if (has_key_lists(params)) return {{0, 0, KeyList<HostAddress>::length(params, request)}, {}};
  const Range tokens = tokens_of(params, packed_rows);
  SpannedKeys keys{visible_to_any(params.window, request, tokens.begin, tokens.end - 1), {}};
  for (int token = tokens.begin; params.key_spans.firsts.present && token < tokens.end; ++token)
    keys.add(read_span<HostAddress>(params, request, token));
  return keys;
}

inline KeyTiles key_tiles(const Task& task) {
  return KeyTiles(task.keys.hull, task.tile_keys, task.keys.gap);
}

inline MaxPageTableIdx max_page_table_idx_of(const PrefillParams& params, const Task& task) {
  return MaxPageTableIdx::of(task.request.kv_len, params.cache.page_size);
}

inline KvSlot slot_of(const PrefillParams& params, const Request& request, uint32_t key,
                      MaxPageTableIdx max_page_table_idx) {
  return PagedKv<HostAddress>(params, request.table_offset, key, max_page_table_idx).slot(params);
}

struct Kernel {
  using Run = void(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx,
                   const Task* next);

  int panel_rows;
  Run* run;
  int64_t (*run_bare_fmas)(int64_t steps);  // returns the FLOPs
};

extern const Kernel kAmxKernel, kAvx512Bf16Kernel, kAvx512VnniKernel, kAvx512Kernel, kAvx2Kernel,
    kPortableKernel;

}  // namespace fmha::cpu
