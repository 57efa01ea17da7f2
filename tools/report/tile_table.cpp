// Prints the tile table for the report: target, bucket and kind, then what machine code does not record.
#include "arch/tile_table.h"

#include <cstdio>

int main() {
  const char* targets[] = {"gfx942", "gfx950", "sm_80", "sm_90a"};
  const char* kinds[] = {"large", "small", "general", "wgmma"};
  for (int target = 0; target < 4; ++target) {
    for (int bucket = 64; bucket <= 256; bucket *= 2) {
      for (int kind = 0; kind < 4; ++kind) {
        const auto shape = fmha::tile_shape(fmha::Target(target), bucket, fmha::TileKind(kind));
        std::printf("%s %d %s %d %d %d\n", targets[target], bucket, kinds[kind], shape.threads(),
                    shape.shared_bytes(bucket), shape.keys / shape.step_keys);
      }
    }
  }
}
