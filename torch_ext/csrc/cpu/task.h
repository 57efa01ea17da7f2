// One thread's unit of work, and what each instruction set offers to run it.
#pragma once

#include <algorithm>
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
// A task converts each key once for all its panels, and their q and output must stay in the L2 cache.
constexpr int kMaxTaskRows = 384;

// Few rows do little with a tile, so theirs must stay in the L1 cache. Many rows gain from longer sums.
constexpr int kSmallTileKeys = 32, kLargeTileKeys = 96, kMostRowsOfSmallTile = 48;

struct Range {
  int begin, end;

  int size() const { return end - begin; }

  Range nth_part(int64_t part, int parts) const {
    return {int(begin + size() * part / parts), int(begin + size() * (part + 1) / parts)};
  }
};

// Rows' softmax and P.V over only some of their keys.
class PartialRows {
 public:
  PartialRows() = default;
  PartialRows(size_t rows, int channels) : channels_(channels), states_(rows), values_(rows * channels) {}

  void store(size_t row, SoftmaxState state, const float* pv) {
    states_[row] = state;
    std::copy_n(pv, channels_, &values_[row * channels_]);
  }

  SoftmaxState state(size_t row) const { return states_[row]; }
  const float* pv(size_t row) const { return &values_[row * channels_]; }

 private:
  int channels_ = 0;
  std::vector<SoftmaxState> states_;
  std::vector<float> values_;
};

// Of tasks that differ only in their keys.
struct SplitResults {
  SplitResults(int parts, int rows_per_part, int channels)
      : parts(parts), running(parts), rows(size_t(parts) * rows_per_part, channels) {}

  const int parts;
  std::atomic<int> running;
  PartialRows rows;  // as [part][KV head][packed row]
};

// A request's first keys, if other requests have them in the same pages. Earlier tasks have attended to them,
// in one part for each set of requests that shares some.
struct SharedPrefix {
  uint32_t keys;                // a multiple of both sizes of tile
  const PartialRows* results;   // as [token][query head]
  std::vector<int> first_rows;  // the request's first token there, in each part
};

// Of a task's rows, as [KV head][packed row].
using RowSet = std::bitset<kMaxTaskRows>;

// Keys are numbered by their positions; with `key_indices`, by their places in the list.
struct Task {
  Request request;
  Range kv_heads, packed_rows;
  SpannedKeys keys;  // that any of its rows may see
  int tile_keys;
  Range tiles;          // as `key_tiles` numbers them
  SplitResults* split;  // null if the task has all the keys of its rows
  int part;
  const SharedPrefix* prefix = nullptr;    // the keys before the task's own, if any
  PartialRows* results_to_keep = nullptr;  // takes the place of `out` and `lse` if the keys are a prefix
  const RowSet* only_rows = nullptr;       // whose results are wanted, if not all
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

// With all the tiles that those rows may see.
inline Task with_rows(const PrefillParams& params, Task task, Range packed_rows) {
  task.packed_rows = packed_rows;
  task.keys = keys_of(params, task.request, packed_rows);
  task.tiles = {task.prefix ? int(task.prefix->keys / task.tile_keys) : 0, int(key_tiles(task).count())};
  return task;
}

// For all KV heads.
inline Task whole_task(const PrefillParams& params, const Request& request, Range packed_rows) {
  const bool is_small = rows_sharing_keys(params, request) <= kMostRowsOfSmallTile && !params.batch_invariant;
  const int tile_keys = is_small ? kSmallTileKeys : kLargeTileKeys;
  return with_rows(params, {request, {0, params.cache.heads}, {}, {}, tile_keys, {}, nullptr, 0},
                   packed_rows);
}

// Whether the rows of K or V are more than elements of one float type, which every kernel reads.
inline bool is_block_scaled(const CacheView& view, const BlockScaling& blocks) {
  return blocks.is_used() || view.type == DType::i8 || view.type == DType::e2m1;
}

class KeyScorer;

// The vector code of the ops other than attention.
struct OtherKernels {
  // Divides each group of channels by its descale and rounds, as core's `append_kv_channels` does.
  void (*append_row)(const char* source, DType source_type, int channels, const float* descales,
                     int group_channels, DType type, char* destination);
  // One row and head of K or of V, as core's `quantize_kv_channels` writes them.
  void (*quantize_row)(const RowsView& source, const CacheView& view, const DescaleView& global_descale,
                       const BlockScaling& blocks, int row, int head, int64_t page, uint32_t token);
  KeyScorer* (*new_scorer)(const SelectParams& params);
};

struct Kernel {
  using Run = void(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx,
                   const Task* next);

  int panel_rows;
  Run* run;
  int64_t (*run_bare_fmas)(int64_t steps);  // returns the FLOPs
  const OtherKernels* others;
};

extern const OtherKernels kAvx512OtherKernels;
extern const Kernel kAmxKernel, kAvx512Bf16Kernel, kAvx512VnniKernel, kAvx512Kernel, kAvx2Kernel,
    kPortableKernel;

}  // namespace fmha::cpu
