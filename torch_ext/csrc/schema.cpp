#include "schema.h"

namespace fmha {
namespace {

constexpr const char* kPrefillTensors =
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor cu_seqlens_q, Tensor page_table";

constexpr const char* kPrefillOptions =
    "*, Tensor? seqlens_k=None, Tensor? kv_indptr=None, Tensor? kv_last_page_lens=None, "
    "Tensor? q_offsets=None, SymInt max_seqlen_q=0, SymInt max_seqlen_k=0, "
    "float? softmax_scale=None, bool causal=False, int window_left=-1, int window_right=-1, "
    "int sink_tokens=0, Tensor? sink_logits=None, float logits_soft_cap=0.0, Tensor? alibi_slopes=None, "
    "Tensor? custom_mask=None, Tensor? mask_indptr=None, "
    "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, int num_splits=0";

template <class... Fields>
void take_in_order(StableIValue* stack, Fields&... fields) {
  ((fields = take<Fields>(*stack++)), ...);
}

}  // namespace

void define_ops(Library& library) {
  const std::string tensors = kPrefillTensors, options = kPrefillOptions;
  library.def(("batch_prefill(" + tensors + ", " + options + ") -> (Tensor out, Tensor lse)").c_str());
  library.def(
      ("batch_prefill_out(" + tensors + ", Tensor(a!) out, Tensor(b!)? lse, " + options + ") -> ()").c_str());
  library.def(("validate(" + tensors + ", " + options + ") -> ()").c_str());
  library.def(
      "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, *, "
      "Tensor? k_descale=None, Tensor? v_descale=None) -> ()");
  library.def("merge_states(Tensor outs, Tensor lses) -> (Tensor out, Tensor lse)");
  library.def("describe_backend(Tensor tensor) -> str");
}

PrefillArguments take_prefill_arguments(StableIValue* tensors, StableIValue* options) {
  PrefillArguments a;
  take_in_order(tensors, a.q, a.k_cache, a.v_cache, a.cu_seqlens_q, a.page_table);
  take_in_order(options, a.seqlens_k, a.kv_indptr, a.kv_last_page_lens, a.q_offsets, a.max_seqlen_q,
                a.max_seqlen_k, a.softmax_scale, a.causal, a.window_left, a.window_right, a.sink_tokens,
                a.sink_logits, a.logits_soft_cap, a.alibi_slopes, a.custom_mask, a.mask_indptr, a.q_descale,
                a.k_descale, a.v_descale, a.num_splits);
  return a;
}

AppendArguments take_append_arguments(StableIValue* stack) {
  AppendArguments a;
  take_in_order(stack, a.k, a.v, a.k_cache, a.v_cache, a.slots, a.k_descale, a.v_descale);
  return a;
}

}  // namespace fmha
