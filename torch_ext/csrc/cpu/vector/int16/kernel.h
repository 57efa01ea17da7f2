// The kernel that computes a prefill's P.V in 16-bit integers, where the result is bf16. A finer result
// would show their rounding.
#pragma once

#include "cpu/vector/fp32/kernel.h"
#include "cpu/vector/int16/prefill_panel.h"

// Quantizing a tile of V pays only if many rows use it, and quantizing P only in a sum over many keys. The
// request alone decides, so the cut into tasks changes no bit. A row of `batch_invariant` must not notice its
// request.
inline bool gains_from_int16(const PrefillParams& params, const Request& request) {
  constexpr int kLeastRows = 2 * kLanes, kLeastKeys = 32;
  return params.out.type == DType::bf16 && !params.batch_invariant &&
         rows_sharing_keys(params, request) >= kLeastRows && request.kv_len >= kLeastKeys;
}

template <class Words>
void run_int16_task(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx,
                    const Task* next) {
  if (!gains_from_int16(params, task.request)) return run_task(params, task, max_page_table_idx, next);
  const RowSet left = run_in_scratch<Int16PrefillPanel<Words>>(params, task, max_page_table_idx, next);
  redo_rows(run_task, left, params, task, max_page_table_idx);
}
