#include "validate.h"

#include "core/append_kv.h"
#include "core/page_table.h"
#include "core/visibility.h"
#include "error.h"
#include "tensors.h"

namespace fmha {
namespace {

int64_t at(const IndexView& indices, int64_t index) { return indices.at<HostAddress>(index); }

void raise_fault(const PrefillParams& params, const Request& request) {
  const BatchLayout& batch = params.batch;
  const int index = request.index;
  const int64_t value = request.faulty_value, page_size = params.cache.page_size.value();
  const char* length_source = batch.seqlens_k.present ? "seqlens_k" : "kv_indptr";
  switch (request.fault) {
    case Fault::none:
      return;
    case Fault::rows:
      fail("request ", index, ": cu_seqlens_q gives it rows ", at(batch.cu_seqlens_q, index), " to ",
           at(batch.cu_seqlens_q, index + 1), ", out of order or outside 0..", batch.rows);
    case Fault::kv_indptr:
      fail("request ", index, ": kv_indptr holds ", value, ", out of order or outside 0..",
           batch.table_entries, " (the request's entries are ", at(batch.kv_indptr, index), " to ",
           at(batch.kv_indptr, index + 1), ")");
    case Fault::last_page_len:
      fail("request ", index, ": kv_last_page_lens is ", value, ", outside 1..", page_size);
    case Fault::length_range:
      fail("request ", index, ": ", length_source, " gives length ", value, ", outside 0..",
           kMaxKeysPerRequest);
    case Fault::table_too_short:
      fail("request ", index, ": seqlens_k is ", value, ", more than its ",
           batch.kv_indptr.present ? at(batch.kv_indptr, index + 1) - at(batch.kv_indptr, index)
                                   : batch.table_entries,
           " page_table entries hold at page size ", page_size);
    case Fault::mask_too_short:
      fail("request ", index, ": its ", request.q_len, " x ", value, " mask does not fit from mask_indptr ",
           at(batch.mask_indptr, index), " to ", at(batch.mask_indptr, index + 1), " in a custom_mask of ",
           batch.mask_entries, " entries");
    case Fault::q_offset:
      fail("request ", index, ": q_offsets is ", value, ", outside the range of int32");
  }
}

void validate_pages(const PrefillParams& params, const Request& request) {
  const Divisor page_size = params.cache.page_size;
  const auto max_page_table_idx = MaxPageTableIdx::of(request.kv_len, page_size);
  const KeyTiles live_pages(live_keys(params.window, request), page_size.value());
  for (uint32_t i = 0; i < live_pages.count(); ++i) {
    const uint32_t key = live_pages.first_key(i);
    const TableEntry entry =
        read_page_table<HostAddress>(params, request.table_offset, key, max_page_table_idx);
    const int64_t page = params.batch.page_table.value(entry.page);
    FMHA_REQUIRE(in_pool(params.cache, page), "request ", request.index, ": its page_table entry ",
                 page_size.divide(key), " is page ", page, ", outside the pool of ", params.cache.pages,
                 " pages");
  }
}

void validate_metadata(const PrefillParams& params) {
  const BatchLayout& batch = params.batch;
  if (batch.requests == 0) {
    const int64_t only = at(batch.cu_seqlens_q, 0);
    FMHA_REQUIRE(0 <= only && only <= batch.rows, "cu_seqlens_q holds ", only, ", outside 0..", batch.rows);
  }
  for (int index = 0; index < batch.requests; ++index) {
    const Request request = read_request<HostAddress>(params, index);
    raise_fault(params, request);
    validate_pages(params, request);
  }
}

// Points `view` at the tensor's values in host memory, which the result keeps alive.
OptionalTensor view_on_host(const OptionalTensor& tensor, IndexView& view) {
  if (!tensor) return std::nullopt;
  const Tensor host = on_host(*tensor);
  view = Argument("", host).as_indices();
  return host;
}

}  // namespace

void validate_on_host(const PrefillArguments& arguments, PrefillParams params) {
  BatchLayout& batch = params.batch;
  const OptionalTensor table = view_on_host(arguments.page_table, batch.page_table);
  if (table->dim() == 2) batch.table_row_stride = Argument("page_table", *table).stride(0);
  const OptionalTensor others[] = {view_on_host(arguments.cu_seqlens_q, batch.cu_seqlens_q),
                                   view_on_host(arguments.seqlens_k, batch.seqlens_k),
                                   view_on_host(arguments.kv_indptr, batch.kv_indptr),
                                   view_on_host(arguments.kv_last_page_lens, batch.kv_last_page_lens),
                                   view_on_host(arguments.q_offsets, batch.q_offsets),
                                   view_on_host(arguments.mask_indptr, batch.mask_indptr)};
  validate_metadata(params);
}

void validate_on_host(const AppendArguments& arguments, AppendParams params) {
  const OptionalTensor slots = view_on_host(arguments.slots, params.slots);
  for (int row = 0; row < params.rows; ++row) {
    const int64_t slot = at(params.slots, row);
    FMHA_REQUIRE(slot == -1 || slot_in_pool(params.cache, slot), "row ", row, ": slots holds ", slot,
                 ", which is neither -1 nor in the pool of ", params.cache.pages, " pages of ",
                 params.cache.page_size.value(), " tokens");
  }
}

}  // namespace fmha
