// Which of a step's other work the wide-head loop issues after each MFMA.
#pragma once

#include "arch/cdna/mfma_slots.h"
#include "arch/cdna/mfma_stream.h"

namespace fmha {

template <class Traits>
class WideHeadSchedule {
  using Stream = MfmaStream<Traits>;
  using Loader = typename Traits::template Loader<Traits>;
  static constexpr int kColumns = MmaOf<Traits>::Scores::kColumns;
  static constexpr int kLatency = Traits::Arch::kLdsLatencyInMfmas;
  // A single stage that is both K and V can be refilled only once V has been read. So V is read far ahead.
  static constexpr bool kReadsEarly = Traits::kVInsideK && Traits::kStages == 1;

 public:
  static constexpr int kSlotsQk = Stream::kSlotsQk, kSlots = Stream::kSlots;

  // The slots whose operands have been asked for before `slot`. Those from kSlots on are the next step's.
  static constexpr int read_before(int slot) {
    if (slot < kSlotsQk) return smaller(slot + kLatency, kSlotsQk);
    const int early = kReadsEarly ? smaller(slot + 2 * kLatency + (slot - kSlotsQk), kSlots) : 0;
    return larger(slot + kLatency, early);
  }

  // The barrier after which K may be overwritten, if the one that follows Q.K does not say so already.
  static constexpr int kFreeingSlot = kReadsEarly               ? (kSlots + kSlotsQk) / 2 - 2
                                      : Traits::kScoresReplaceK ? kSlotsQk
                                                                : -1;
  // The barrier after which the next step's K has arrived. The remaining MFMAs cover its first reads.
  static constexpr int kArrivalSlot = kSlots - kLatency;

  // With a second stage, the next step's K is stored a phase earlier: during Q.K, which has less else to do.
  static constexpr bool kStoresKEarly = Traits::kStages > 1;
  static constexpr int stored_k(int slot) {
    if (kStoresKEarly) return share(Loader::kLoadsK, 0, kSlotsQk, slot);
    return share(Loader::kLoadsK, larger(kFreeingSlot, kSlotsQk), kArrivalSlot - (kReadsEarly ? 3 : 2), slot);
  }
  static constexpr int stored_v(int slot) { return share(Loader::kLoadsV, 0, kSlotsQk - 1, slot); }

  // The first group of P.V waits for its probabilities, and the others' come during the group before.
  static constexpr int exponentiated(int slot) {
    constexpr int kFirst = kColumns * Stream::kGroupSlots / (kSlots - kSlotsQk);
    return slot < kSlotsQk ? 0
                           : kFirst + share(kColumns - kFirst, kSlotsQk, Stream::kLastGroupSlot - 1, slot);
  }
  static constexpr int summed(int slot) { return share(kColumns, Stream::kLastGroupSlot, kSlots, slot); }
};

}  // namespace fmha
