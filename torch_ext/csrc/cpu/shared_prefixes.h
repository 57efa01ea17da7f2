// Cascade attention without an argument for it: finds the requests whose tables begin with the same pages,
// so that those keys are read once for all their rows.
#pragma once

#include <list>

#include "cpu/task.h"

namespace fmha::cpu {

class SharedPrefixes {
 public:
  // Takes the shared keys out of `tasks`, which then point into this object.
  SharedPrefixes(const PrefillParams& params, std::vector<Task>& tasks);
  SharedPrefixes(const SharedPrefixes&) = delete;

  // The work on the shared keys, as a call of its own. It must finish before the other tasks start.
  const PrefillParams& params() const { return params_; }
  const std::vector<Task>& tasks() const { return tasks_; }

 private:
  struct Member {
    Task* task;
    uint32_t seen_keys;  // that all its rows see
    SharedPrefix* prefix;
    int64_t page;  // by which the members were last sorted
  };
  using Members = std::vector<Member>::iterator;

  int64_t page_of(const Member& member, uint32_t key) const;
  uint32_t common_keys(Members begin, Members end, uint32_t first_key) const;
  void share(Members begin, Members end, uint32_t first_key);
  void add_part(Members begin, Members end, uint32_t first_key, uint32_t end_key);
  void gather_q();

  PrefillParams params_;
  std::vector<Task> tasks_;
  std::list<SharedPrefix> prefixes_;  // a list, because tasks point into it
  std::vector<int> q_rows_;           // the call's row for each of ours
  std::vector<char> q_;
  PartialRows results_;
};

}  // namespace fmha::cpu
