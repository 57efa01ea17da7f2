#include "machine/global.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <unordered_map>
#include <utility>

#include "machine/settings.h"

namespace emulator {

enum class Role { other, cache, table, allocation };

struct Buffer {
  std::string name;
  uintptr_t base;
  bool writable;
  Role role;
  int64_t run;                   // bytes that are adjacent
  std::vector<Dimension> outer;  // the rest, by falling stride
  const Buffer* alias;           // an earlier argument with the same base

  // Strides may overlap, so an index that fits one dimension may still have to give way.
  bool contains(int64_t offset, int bytes, size_t dimension = 0) const {
    if (dimension == outer.size()) return offset >= 0 && offset + bytes <= run;
    int64_t inner_extent = run;
    for (size_t i = dimension + 1; i < outer.size(); ++i)
      inner_extent += (outer[i].size - 1) * outer[i].stride;
    const auto [size, stride] = outer[dimension];
    for (int64_t index = std::min(offset / stride, size - 1);
         index >= 0 && offset - index * stride < inner_extent; --index) {
      if (contains(offset - index * stride, bytes, dimension + 1)) return true;
    }
    return false;
  }
};

namespace {

constexpr int kLineBytes = 64;

struct LineWrite {
  uint64_t bytes;
  uint32_t block;
};

struct BlockRecord {
  // The one that each thread serves; without one it may read no entry of the table.
  std::vector<int64_t> requests = std::vector<int64_t>(kMaxThreads, INT64_MAX);
  int64_t cache_bytes = 0;
};

struct Changes {
  const Buffer* buffer = nullptr;
  const char* versions;
  int count;
  std::mt19937 choice;
};

std::deque<Buffer> buffers;
Changes changes;
std::vector<std::pair<uintptr_t, const Buffer*>> by_base;
std::vector<TableSpan> table_spans;
std::unordered_multimap<uintptr_t, LineWrite> writes;
BlockRecord block;

Role role_of(const std::string& name) {
  if (name == "k_cache" || name == "v_cache") return Role::cache;
  if (name == kAllocationName) return Role::allocation;
  return name == "page_table" ? Role::table : Role::other;
}

const Buffer& find_owner(const Buffer* buffer, uintptr_t address, int bytes, bool write, Site site) {
  const auto fail = [&](const std::string& problem) {
    report("memcheck", site,
           std::string(write ? "a write of " : "a read of ") + std::to_string(bytes) + " bytes " + problem);
  };
  if (!buffer) fail("goes through a pointer to no argument");
  const int64_t offset = address - buffer->base;
  if (address & (bytes - 1)) fail("of " + buffer->name + " is misaligned");
  for (const Buffer* candidate = buffer; candidate; candidate = candidate->alias) {
    if ((candidate->writable || !write) && candidate->contains(offset, bytes)) return *candidate;
  }
  if (buffer->contains(offset, bytes)) fail("goes to " + buffer->name + ", which is an input");
  fail("at byte " + std::to_string(offset) + " is outside " + buffer->name);
  __builtin_unreachable();
}

void change_before_read(int64_t offset, int bytes) {
  const char* version = changes.versions + changes.choice() % changes.count * changes.buffer->run;
  std::memcpy(reinterpret_cast<char*>(changes.buffer->base) + offset, version + offset, bytes);
}

// No guard page sees a read of the next request's entries, so this does.
void check_table_read(int64_t offset, Site site) {
  const int64_t request = block.requests[running.thread];
  const TableSpan span = request < int64_t(table_spans.size()) ? table_spans[request] : TableSpan{};
  if (span.begin <= offset && offset < span.end) return;
  report("memcheck", site,
         "a read of page_table at byte " + std::to_string(offset) + " is outside the entries of request " +
             std::to_string(request) + ", bytes " + std::to_string(span.begin) + " to " +
             std::to_string(span.end));
}

}  // namespace

void forget_buffers() {
  buffers.clear();
  by_base.clear();
  table_spans.clear();
  changes.buffer = nullptr;
}

void add_buffer(const std::string& name, const void* base, int element_bytes,
                std::vector<Dimension> dimensions, bool writable) {
  Buffer buffer{name, uintptr_t(base), writable, role_of(name), element_bytes, {}, buffer_at(base)};
  std::sort(dimensions.begin(), dimensions.end(),
            [](Dimension a, Dimension b) { return a.stride < b.stride; });
  for (const Dimension dimension : dimensions) {
    if (dimension.size == 0) return;  // nothing may be read through its pointer
    if (dimension.size == 1 || dimension.stride == 0) continue;
    if (buffer.outer.empty() && dimension.stride == buffer.run) {
      buffer.run *= dimension.size;
    } else {
      buffer.outer.insert(buffer.outer.begin(), dimension);
    }
  }
  by_base.insert(by_base.begin(), {buffer.base, &buffers.emplace_back(buffer)});
}

void add_constant(const void* base, int bytes) {
  if (!buffer_at(base)) add_buffer("a constant", base, 1, {{bytes, 1}}, false);
}

void set_table_spans(const TableSpan* spans, int64_t requests) {
  table_spans.assign(spans, spans + requests);
}

void change_between_reads(const void* base, const void* versions, int count, uint32_t seed) {
  changes = {buffer_at(base), static_cast<const char*>(versions), count, std::mt19937(seed)};
}

void start_global_launch(const void* arguments, int bytes) {
  writes = {};
  for (int at = 0; at + 8 <= bytes; at += 8) {
    uintptr_t pointer;
    std::memcpy(&pointer, static_cast<const char*>(arguments) + at, 8);
    const auto whole = std::find_if(buffers.begin(), buffers.end(), [&](const Buffer& each) {
      return each.role == Role::allocation && each.base < pointer && pointer < each.base + each.run;
    });
    if (whole == buffers.end()) continue;
    const int64_t before = pointer - whole->base, rest = std::exchange(whole->run, before) - before;
    add_buffer(kAllocationName, reinterpret_cast<const void*>(pointer), 1, {{rest, 1}}, true);
  }
}

void start_global_block() { block = {}; }

void note_request_read(int request) { block.requests[running.thread] = request; }

std::vector<int64_t> allocations() {
  std::vector<int64_t> pairs;
  for (const Buffer& each : buffers) {
    if (each.role == Role::allocation) pairs.insert(pairs.end(), {int64_t(each.base), each.run});
  }
  return pairs;
}

const Buffer* buffer_at(const void* base) {
  for (const auto& [address, buffer] : by_base) {
    if (address == uintptr_t(base)) return buffer;
  }
  return nullptr;
}

void check_global_read(const Buffer* buffer, uintptr_t address, int bytes, Site site) {
  if (!settings.checks) return;
  const Buffer& owner = find_owner(buffer, address, bytes, false, site);
  const int64_t offset = address - owner.base;
  if (&owner == changes.buffer) change_before_read(offset, bytes);
  if (owner.role == Role::cache) {
    counts.cache_bytes += bytes;
    counts.most_block_cache_bytes = std::max(counts.most_block_cache_bytes, block.cache_bytes += bytes);
  } else if (buffer->alias) {
    return;  // there is no telling which of the two arguments is meant
  } else if (owner.role == Role::table && !changes.buffer) {
    check_table_read(offset, site);
  }
}

void check_global_atomic(const Buffer* buffer, uintptr_t address, int bytes, Site site) {
  if (settings.checks) find_owner(buffer, address, bytes, true, site);
}

void check_global_write(const Buffer* buffer, uintptr_t address, int bytes, Site site) {
  if (!settings.checks) return;
  const Buffer& owner = find_owner(buffer, address, bytes, true, site);
  if (changes.buffer) return;  // a row, a slot or a partial result may now have two owners
  const uint64_t written = ((uint64_t{1} << bytes) - 1) << address % kLineBytes;
  LineWrite* own = nullptr;
  for (auto [other, end] = writes.equal_range(address / kLineBytes); other != end; ++other) {
    if (other->second.block == running.block) {
      own = &other->second;
    } else if (other->second.bytes & written) {
      report("racecheck", site,
             "byte " + std::to_string(address - owner.base) + " of " + owner.name +
                 " was also written by block " + std::to_string(other->second.block));
    }
  }
  if (own)
    own->bytes |= written;
  else
    writes.insert({address / kLineBytes, {written, running.block}});
}

}  // namespace emulator
