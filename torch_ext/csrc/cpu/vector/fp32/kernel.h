// The kernel that converts every operand to fp32.
#pragma once

#include "cpu/vector/fp32/decode_panel.h"
#include "cpu/vector/fp32/prefill_panel.h"
#include "cpu/vector/pipeline.h"

void run_task(const PrefillParams& params, const Task& task, MaxPageTableIdx max_page_table_idx,
              const Task* next) {
  run_in_panels<Fp32DecodePanel, Fp32PrefillPanel>(params, task, max_page_table_idx, next);
}
