// The tile scheduler: which block does which work. Lengths live on the device, so the plan is made there
// (planner.h), and the host only bounds the result.
//
// The heads of a GQA group are packed into a request's rows: packed row r is token r / group. A
// work item is one tile of packed rows and one split of the keys that it sees, for each KV head.
#pragma once

#include "core/spans_and_lists.h"

namespace fmha {

// Running totals up to a request. Under split-KV, each item writes one partial tile.
struct alignas(8) ScheduleEntry {
  uint32_t first_item, first_partial;
};

// A request's record is its ScheduleEntry, then the Request as the planner read and checked it. Later
// kernels use that copy, so all their threads agree with the plan whatever becomes of the index tensors.
constexpr int64_t kScheduleRecordBytes = sizeof(ScheduleEntry) + sizeof(Request);

// The work of one attention kernel.
struct Schedule {
  void* entries;   // [requests + 1] records of kScheduleRecordBytes; null if no later launch needs them
  void* partials;  // [partial_tiles, KV heads, partial_rows] records of `partial_bytes`
  uint32_t min_rows, max_rows;  // the requests that it takes, by packed rows
  uint32_t tile_rows, partial_rows;
  uint32_t partial_tiles, max_splits, min_split_keys;
};

// A schedule's entries, in its records or in a block's shared memory.
template <class Address, int kPitch>
struct ScheduleEntries {
  Address first;

  FMHA_DEVICE Address of(int request) const { return first + request * kPitch; }
};

template <class Address>
FMHA_DEVICE ScheduleEntries<Address, kScheduleRecordBytes> records_of(const Schedule& schedule) {
  return {Address(schedule.entries)};
}

template <class Address>
FMHA_DEVICE Address request_address(const Schedule& schedule, int request) {
  return records_of<Address>(schedule).of(request) + sizeof(ScheduleEntry);
}

// How many items the persistent blocks have claimed. It lies in the last record, which has no Request.
template <class Address>
FMHA_DEVICE Address item_counter(const PrefillParams& params, const Schedule& schedule) {
  return request_address<Address>(schedule, params.batch.requests);
}

// A Request moves 8 bytes at a time. The emulator tells by this type which request a thread serves.
struct alignas(8) RequestStart {
  int32_t index, first_row;
};

namespace detail {

struct RequestPieces {
  static constexpr int kOthers = sizeof(Request) / 8 - 1;
  RequestStart start;
  Words<2> others[kOthers];
};

}  // namespace detail

template <class Address>
FMHA_DEVICE void store_request(Address address, const Request& request) {
  const auto pieces = bit_cast<detail::RequestPieces>(request);
  store(address, pieces.start);
  FMHA_UNROLL
  for (int i = 0; i < pieces.kOthers; ++i) store(address + 8 * (i + 1), pieces.others[i]);
}

template <class Address>
FMHA_DEVICE Request load_request(Address address) {
  detail::RequestPieces pieces;
  pieces.start = load<RequestStart>(address);
  FMHA_UNROLL
  for (int i = 0; i < pieces.kOthers; ++i) pieces.others[i] = load<Words<2>>(address + 8 * (i + 1));
  return bit_cast<Request>(pieces);
}

// A record is a row's unnormalised output in fp32, then its SoftmaxState, padded to 16 bytes.
FMHA_INLINE int64_t partial_bytes(int channels) { return channels * 4 + 16; }

struct alignas(8) RequestLoad {
  uint32_t tiles, keys;
};

FMHA_INLINE RequestLoad load_of(const PrefillParams& params, const Schedule& schedule,
                                const Request& request) {
  const uint32_t rows = packed_rows(params, request);
  if (rows < schedule.min_rows || rows > schedule.max_rows) return {0, 0};
  const uint32_t tiles = ceil_div(rows, schedule.tile_rows);
  if (params.key_lists.blocks.present) return {tiles, KeyList<HostAddress>::length(params, request)};
  const VisibleKeys live = live_keys(params.window, request);  // spans are left out of this estimate
  return {tiles, live.end - live.begin + smaller(live.sink_end, live.begin)};
}

// Shares the partial tiles out in proportion to the requests' work, which is tiles x keys. It rounds running
// totals, so that like requests get like shares and all of them together never more than there are.
class SplitAllocator {
 public:
  FMHA_INLINE SplitAllocator(const Schedule& schedule, uint64_t work_before, uint64_t all_work)
      : schedule_(schedule),
        tiles_per_work_(float(schedule.partial_tiles) / float(larger<uint64_t>(all_work, 1))),
        work_(work_before) {}

  FMHA_INLINE uint32_t splits_of_next(RequestLoad load) {
    const uint32_t before = allocated();
    work_ += uint64_t{load.tiles} * load.keys;
    const uint32_t share = (allocated() - before) / larger(load.tiles, 1u);
    return clamped(smaller(share, load.keys / schedule_.min_split_keys), 1u, schedule_.max_splits);
  }

 private:
  // It never falls as the work grows. Up to 2^21 partial tiles, its rounding errors stay below half of one.
  FMHA_INLINE uint32_t allocated() const {
    return uint32_t(FMHA_MATH(rintf)(float(work_) * tiles_per_work_));
  }

  const Schedule& schedule_;
  float tiles_per_work_;
  uint64_t work_;
};

struct WorkItem {
  Request request;
  int32_t kv_head;
  uint32_t first_row, rows;  // packed, within the request
  uint32_t split, splits;
  uint32_t first_partial;  // of this tile's splits
};

// What a kernel's blocks stand for: attention has one per item, combining one per partial tile.
enum class Numbering { items, partial_tiles };

// The KV head varies fastest: an AMD GPU gives blocks to its eight chiplets (XCDs) in turn, so those that
// share K and V then share a cache. Returns false for the blocks that the host's bound added.
template <Numbering kNumbering, class Entries, class RequestOf>
FMHA_DEVICE bool find_work(const PrefillParams& params, const Schedule& schedule, Entries entries,
                           RequestOf request_of, uint32_t block, WorkItem& work) {
  const auto entry = [&](int request) { return load<ScheduleEntry>(entries.of(request)); };
  const auto first = [&](int request) {
    return kNumbering == Numbering::items ? entry(request).first_item : entry(request).first_partial;
  };
  const uint32_t number = block / params.cache.heads;
  int low = 0, high = params.batch.requests;
  if (number >= first(high)) return false;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    const bool before = number < first(middle);
    low = before ? low : middle;
    high = before ? middle : high;
  }

  work.request = request_of(low);
  const uint32_t rows = packed_rows(params, work.request);
  const uint32_t tiles = ceil_div(rows, schedule.tile_rows);
  const uint32_t local = number - first(low), count = first(high) - first(low);
  // A request that was read a second time may no longer be the one that was planned.
  if (tiles == 0) return false;
  work.splits = entry(high).first_partial > entry(low).first_partial ? count / tiles : 1;
  if (work.splits * tiles != count) return false;
  work.kv_head = block % params.cache.heads;
  work.split = local % work.splits;
  work.first_partial = entry(low).first_partial + local - work.split;
  // Later rows see more keys under a causal mask, so they start first.
  work.first_row = (tiles - 1 - local / work.splits) * schedule.tile_rows;
  work.rows = smaller(rows - work.first_row, schedule.tile_rows);
  return true;
}

// The same, in a schedule that an earlier launch has written.
template <class Address, Numbering kNumbering>
FMHA_DEVICE bool find_work(const PrefillParams& params, const Schedule& schedule, uint32_t block,
                           WorkItem& work) {
  const auto request_of = [&](int index) { return load_request(request_address<Address>(schedule, index)); };
  return find_work<kNumbering>(params, schedule, records_of<Address>(schedule), request_of, block, work);
}

struct QueryRow {
  int32_t token;  // within the request
  int32_t head;
};

// Rows past the item's end repeat its last one, so they are safe to read for.
FMHA_INLINE QueryRow query_row(const PrefillParams& params, const WorkItem& work, uint32_t tile_row) {
  const uint32_t packed = work.first_row + smaller(tile_row, work.rows - 1);
  const uint32_t token = params.group.divide(packed);
  return {int32_t(token), int32_t(packed + (work.kv_head - token) * params.group.value())};
}

template <class Address>
FMHA_DEVICE Address partial_record(const PrefillParams& params, const Schedule& schedule,
                                   const WorkItem& work, uint32_t split, uint32_t tile_row) {
  const int64_t tile = int64_t{work.first_partial + split} * params.cache.heads + work.kv_head;
  return Address(schedule.partials) +
         (tile * schedule.partial_rows + tile_row) * partial_bytes(params.out.channels);
}

}  // namespace fmha
