#include "cpu/plan.h"

#include <algorithm>
#include <cmath>

namespace fmha::cpu {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int kMostHeadsPerTask = 8;      // two tiles of them must fit in the L2 cache
constexpr int kSplitPartsPerThread = 32;  // bounds the scratch of split-KV
constexpr int kPanelsPerPlan = 1 << 14;   // and that of the tasks
constexpr int kMinKeysPerAutomaticPart = 256;

// Costs count pairs of a row and a key. Reading a key, or a row, costs as much as some pairs do.
constexpr double kCostOfKey = 12, kCostOfRow = 16;
constexpr double kMinCostOfTask = 4096;  // less is not worth waking a thread

double cost(const Task& task) {
  const double keys = double(task.tiles.size()) * task.tile_keys, rows = task.packed_rows.size();
  return task.kv_heads.size() * (rows * keys + kCostOfKey * keys + kCostOfRow * rows);
}

class Planner {
 public:
  Planner(const PrefillParams& params, const std::vector<Task>& uncut, int panel_rows, int threads)
      : params_(params),
        panel_rows_(panel_rows),
        threads_(threads),
        spare_parts_(kSplitPartsPerThread * threads) {
    double total = 0;
    for (const Task& task : uncut) total += cost(task);
    fair_cost_ = threads == 1 ? total : std::max(total / (threads * kTasksPerThread), kMinCostOfTask);
    for (const Task& task : uncut) cut_rows(task);
  }

  Plan finish() && {
    const auto costs_more = [](const Task& a, const Task& b) { return cost(a) > cost(b); };
    if (threads_ > 1 && plan_.tasks.size() > 1)
      std::stable_sort(plan_.tasks.begin(), plan_.tasks.end(), costs_more);
    make_shares();
    return std::move(plan_);
  }

 private:
  // Shares shrink with the work that is left, so that the threads still finish together.
  void make_shares() {
    double left = 0, room = 0;
    for (const Task& task : plan_.tasks) left += cost(task);
    for (int index = 0; index < int(plan_.tasks.size()); ++index) {
      const double own = cost(plan_.tasks[index]);
      if (own > room) {
        plan_.shares.push_back({index, index});
        room = threads_ == 1 ? left : std::max(left / (threads_ * kTasksPerThread), kMinCostOfTask);
      }
      ++plan_.shares.back().end;
      room -= own, left -= own;
    }
  }

  int panels_in(const Task& task) const { return (task.packed_rows.size() - 1) / panel_rows_ + 1; }
  int most_panels() const { return kMaxTaskRows / panel_rows_; }
  int fair_parts(double cost) const { return int(std::ceil(cost / fair_cost_)); }

  // A task converts each key once for all its panels, so it takes as many as fairness allows.
  void cut_rows(const Task& task) {
    const int panels = panels_in(task);
    const int parts =
        clamped(fair_parts(cost(task) / task.kv_heads.size()), ceil_div(panels, most_panels()), panels);
    for (int part = 0; part < parts; ++part) {
      const Range own = Range{0, panels}.nth_part(part, parts);
      const int first = task.packed_rows.begin;
      const int64_t end = std::min<int64_t>(first + int64_t{own.end} * panel_rows_, task.packed_rows.end);
      cut_heads(with_rows(params_, task, {first + own.begin * panel_rows_, int(end)}));
    }
  }

  // Heads usually lie side by side in a page. A task with few rows waits on memory, so it takes
  // several heads and reads long runs; it is cut through its keys first.
  void cut_heads(const Task& task) {
    const int heads = task.kv_heads.size();
    const bool heads_share_tiles = rows_sharing_keys(params_, task.request) <= kMostRowsOfSmallTile &&
                                   params_.key_lists.head_stride == 0;
    const int most_heads =
        heads_share_tiles ? smaller(most_panels() / panels_in(task), kMostHeadsPerTask) : 1;
    const int parts =
        clamped(fair_parts(cost(task) / most_key_parts(task)), ceil_div(heads, most_heads), heads);
    for (int part = 0; part < parts; ++part) {
      Task piece = task;
      piece.kv_heads = task.kv_heads.nth_part(part, parts);
      cut_keys(piece);
    }
  }

  int most_key_parts(const Task& task) const {
    const int tiles = task.tiles.size();
    const int allowed = params_.num_splits > 0 ? std::min(params_.num_splits, tiles)
                                               : tiles / (kMinKeysPerAutomaticPart / task.tile_keys);
    return std::max(std::min(allowed, spare_parts_), 1);
  }

  void cut_keys(Task task) {
    const int most = most_key_parts(task);
    const int parts = params_.num_splits > 0 ? most : std::min(fair_parts(cost(task)), most);
    if (parts > 1) {
      const int rows = task.kv_heads.size() * task.packed_rows.size();
      task.split = &plan_.splits.emplace_back(parts, rows, params_.out.channels);
      spare_parts_ -= parts;
    }
    const Range tiles = task.tiles;
    for (task.part = 0; task.part < parts; ++task.part) {
      task.tiles = tiles.nth_part(task.part, parts);
      plan_.tasks.push_back(task);
    }
  }

  const PrefillParams& params_;
  const int panel_rows_, threads_;
  int spare_parts_;
  double fair_cost_;
  Plan plan_;
};

}  // namespace

std::vector<Task> read_tasks(const PrefillParams& params, RequestReader& reader, int panel_rows) {
  std::vector<Task> tasks;
  const int most_rows = ceil_div(kPanelsPerPlan, params.cache.heads) * panel_rows;
  for (int64_t panels = 0; panels < kPanelsPerPlan && !reader.is_done();) {
    const Range rows = reader.next_rows(most_rows);
    if (rows.size() == 0) continue;
    tasks.push_back(whole_task(params, reader.request(), rows));
    panels += int64_t{ceil_div(rows.size(), panel_rows)} * params.cache.heads;
  }
  return tasks;
}

Plan make_plan(const PrefillParams& params, const std::vector<Task>& tasks, int panel_rows, int threads) {
  return Planner(params, tasks, panel_rows, threads).finish();
}

}  // namespace fmha::cpu
