#include "machine/wgmma.h"

#include <deque>
#include <vector>

#include "machine/matrices.h"
#include "machine/shared.h"

namespace emulator {
namespace {

constexpr int kLanes = 32, kDepth = 16;

struct Issued {
  Wgmma lanes[kLanes];
  Site site;
  int first_thread;
  uint32_t group;
};

struct Warp {
  std::deque<Issued> in_flight;
  uint32_t committed;
  bool fenced;
};

Warp warps[kMaxWarps];

// The canonical layouts of the PTX manual, for the swizzled modes.
class Descriptor {
 public:
  explicit Descriptor(uint64_t bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        row_bytes_(256 >> (bits >> 62)) {}

  // Where eight adjacent elements are: along k, or if `transposed` along the rows or columns.
  int chunk(int index, int k, bool transposed) const {
    const int offset = transposed ? 2 * index / row_bytes_ * leading_ + 2 * index % row_bytes_ +
                                        k / 8 * stride_ + k % 8 * row_bytes_
                                  : index / 8 * stride_ + index % 8 * row_bytes_ + 2 * k;
    const int address = start_ + offset;
    return address ^ (address >> 3 & (row_bytes_ - 16));
  }

 private:
  static int field(uint64_t bits, int shift) { return (bits >> shift & 0x3FFF) * 16; }
  int start_, leading_, stride_, row_bytes_;
};

// Calls `visit(offset, is_a, index, k)` for each chunk of shared memory that a wgmma reads.
template <class Visit>
void for_each_chunk(const Issued& issued, Visit visit) {
  const Wgmma& shape = issued.lanes[0];
  const Descriptor a(shape.a_descriptor), b(shape.b_descriptor);
  const bool transposed = shape.a;
  for (int index = 0; index < shape.columns; index += transposed ? 8 : 1) {
    for (int k = 0; k < kDepth; k += transposed ? 1 : 8)
      visit(b.chunk(index, k, transposed), false, index, k);
  }
  const int first_row = issued.first_thread / kLanes % 4 * 16;
  for (int i = 0; !shape.a && i < 32; ++i)
    visit(a.chunk(first_row + i / 2, i % 2 * 8, false), true, i / 2, i % 2 * 8);
}

template <int kColumns>
void compute(const Issued& issued) {
  static Matrices<16, kColumns, kDepth> m;
  const Wgmma& shape = issued.lanes[0];
  for_each_chunk(issued, [&](int offset, bool is_a, int index, int k) {
    const auto chunk = fmha::load<fmha::Words<4>>(fmha::HostAddress(peek_shared(offset)));
    for (int e = 0; e < 8; ++e) {
      (is_a      ? m.a[index][k + e]
       : shape.a ? m.b[k][index + e]
                 : m.b[k + e][index]) = element(shape.type, chunk.word, e);
    }
  });
  for (int lane = 0; shape.a && lane < kLanes; ++lane) set_mma_a(m.a, lane, shape.type, issued.lanes[lane].a);
  m.multiply();
  for (int lane = 0; lane < kLanes; ++lane) {
    float* d = issued.lanes[lane].d;
    for (int g = 0; g < kColumns / 2; ++g) {
      d[g] = (shape.accumulate ? d[g] : 0.0f) + mma_result(m.product, lane, g);
    }
  }
}

void compute(const Issued& issued) {
  issued.lanes[0].columns == 64 ? compute<64>(issued) : compute<128>(issued);
}

// A collective that does `kAction` to the warp, once.
template <void kAction(Warp&, int)>
struct OnWarp {
  int argument;
  static void execute(OnWarp* const* lanes, Site) { kAction(warps[running.warp()], lanes[0]->argument); }
};

void fence(Warp& warp, int) { warp.fenced = true; }
void commit(Warp& warp, int) { ++warp.committed; }

void wait(Warp& warp, int pending) {
  for (; !warp.in_flight.empty() && warp.in_flight[0].group + pending < warp.committed;
       warp.in_flight.pop_front()) {
    const Issued& issued = warp.in_flight[0];
    if (!settings.eager) compute(issued);
    for_each_chunk(issued, [](int offset, auto...) { end_async_read(offset); });
  }
}

template <void kAction(Warp&, int)>
void on_warp(int argument, Site site) {
  OnWarp<kAction> operands{argument};
  collective(operands, site);
}

}  // namespace

void Wgmma::execute(Wgmma* const* lanes, Site site) {
  Warp& warp = warps[running.warp()];
  // Stricter than the manual: each group needs a fence, since its registers were used since the last.
  const bool opens_group = warp.in_flight.empty() || warp.in_flight.back().group != warp.committed;
  if (opens_group && !warp.fenced) report("racecheck", site, "no wgmma.fence comes before this group");
  warp.fenced = false;

  Issued& issued = warp.in_flight.emplace_back();
  for (int lane = 0; lane < kLanes; ++lane) issued.lanes[lane] = *lanes[lane];
  issued.site = site;
  issued.first_thread = running.thread - running.lane();
  issued.group = warp.committed;
  for_each_chunk(issued, [&](int offset, auto...) { begin_async_read(offset, site); });
  if (settings.eager) compute(issued);
}

void reset_wgmma() {
  for (Warp& warp : warps) warp.in_flight.clear(), warp.fenced = false;
}

void wgmma_fence(Site site) { on_warp<fence>(0, site); }
void wgmma_commit(Site site) { on_warp<commit>(0, site); }
void wgmma_wait(int pending, Site site) { on_warp<wait>(pending, site); }

void require_no_wgmma_in_flight() {
  const auto& in_flight = warps[running.warp()].in_flight;
  if (!in_flight.empty())
    report("racecheck", in_flight[0].site, "a wgmma is still in flight when its warp ends");
}

}  // namespace emulator
