// Hopper's asynchronous products. Each warp of a warpgroup computes its own 16 of the 64 rows.
#pragma once

#include "core/numeric.h"
#include "machine/block.h"

namespace emulator {

struct Wgmma {
  fmha::DType type;
  int columns;
  bool accumulate;
  uint64_t a_descriptor, b_descriptor;
  const uint32_t* a;  // null if A is in shared memory; otherwise B is transposed
  float* d;

  static void execute(Wgmma* const* lanes, Site site);
};

void start_products();
void fence_product_registers(Site site);
void commit_products(Site site);
void wait_for_products(int pending, Site site);
void require_no_products_in_flight();

}  // namespace emulator
