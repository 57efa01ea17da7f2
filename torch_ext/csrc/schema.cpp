#include "schema.h"

namespace fmha {
namespace {

std::string prefill_inputs() {
#define FMHA_INPUT(name) ", Tensor " #name
  return std::string(FMHA_PREFILL_INPUTS(FMHA_INPUT)).substr(2);
#undef FMHA_INPUT
}

#define FMHA_OPTION(kind, name, fallback) \
  +std::string(", ") + option_kind::kind::kSchema + " " #name "=" #fallback
std::string prefill_options() { return "*" FMHA_PREFILL_OPTIONS(FMHA_OPTION); }
std::string common_options() { return "*" FMHA_COMMON_OPTIONS(FMHA_OPTION); }
#undef FMHA_OPTION

template <class... Fields>
void take_in_order(StableIValue* stack, Fields&... fields) {
  ((fields = take<Fields>(*stack++)), ...);
}

void define_with_twin(Library& library, const std::string& name, const std::string& arguments,
                      const char* results) {
  for (const std::string& op : {name, no_grad_twin(name)})
    library.def((op + "(" + arguments + ") -> " + results).c_str());
}

}  // namespace

void define_ops(Library& library) {
  const std::string tensors = prefill_inputs(), options = prefill_options();
  define_with_twin(library, "batch_prefill", tensors + ", " + options, "(Tensor out, Tensor lse)");
  define_with_twin(library, "batch_prefill_out", tensors + ", Tensor(a!) out, Tensor(b!)? lse, " + options,
                   "()");
  library.def(
      (kCommonPrefill + ("(" + tensors + ", " + common_options() + ") -> (Tensor out, Tensor lse)")).c_str());
  library.def(("validate(" + tensors + ", " + options + ") -> ()").c_str());
  library.def(("explain(" + tensors + ", str target, " + options + ") -> str").c_str());
  define_with_twin(library, "append_kv",
                   "Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, *, "
                   "Tensor? k_descale=None, Tensor? v_descale=None",
                   "()");
  define_with_twin(library, "quantize_kv",
                   "Tensor x, Tensor(a!) cache, Tensor(b!) descale, Tensor slots, *, Tensor(c!)? tail=None, "
                   "Tensor? global_descale=None, Tensor? v=None, Tensor(d!)? v_cache=None, "
                   "Tensor(e!)? v_descale=None, Tensor(f!)? v_tail=None, Tensor? v_global_descale=None",
                   "()");
  define_with_twin(
      library, "select_keys",
      "Tensor q, Tensor k_cache, Tensor weights, Tensor cu_seqlens_q, Tensor page_table, int top_k, *, "
      "Tensor? seqlens_k=None, Tensor? kv_indptr=None, Tensor? kv_last_page_lens=None, "
      "Tensor? key_counts=None, Tensor? k_descale=None, SymInt max_seqlen_k=0",
      "Tensor");
  define_with_twin(library, "merge_states", "Tensor outs, Tensor lses", "(Tensor out, Tensor lse)");
  library.def("describe_backend(Tensor tensor) -> str");
}

#define FMHA_INPUT(name) take_in_order(tensors++, a.name);
#define FMHA_OPTION(kind, name, fallback) take_in_order(options++, a.name);
PrefillArguments take_prefill_arguments(StableIValue* tensors, StableIValue* options) {
  PrefillArguments a;
  FMHA_PREFILL_INPUTS(FMHA_INPUT)
  FMHA_PREFILL_OPTIONS(FMHA_OPTION)
  return a;
}

PrefillArguments take_common_arguments(StableIValue* tensors, StableIValue* options) {
  PrefillArguments a;
  FMHA_PREFILL_INPUTS(FMHA_INPUT)
  FMHA_COMMON_OPTIONS(FMHA_OPTION)
  return a;
}
#undef FMHA_INPUT
#undef FMHA_OPTION

AppendArguments take_append_arguments(StableIValue* stack) {
  AppendArguments a;
  take_in_order(stack, a.k, a.v, a.k_cache, a.v_cache, a.slots, a.k_descale, a.v_descale);
  return a;
}

QuantizeArguments take_quantize_arguments(StableIValue* stack) {
  QuantizeArguments a;
  take_in_order(stack, a.x, a.cache, a.descale, a.slots, a.tail, a.global_descale, a.v, a.v_cache,
                a.v_descale, a.v_tail, a.v_global_descale);
  return a;
}

SelectArguments take_select_arguments(StableIValue* stack) {
  SelectArguments s;
  PrefillArguments& a = s.attention;
  take_in_order(stack, a.q, a.k_cache, s.weights, a.cu_seqlens_q, a.page_table, s.top_k, a.seqlens_k,
                a.kv_indptr, a.kv_last_page_lens, s.key_counts, a.k_descale, a.max_seqlen_k);
  a.causal = !s.key_counts;
  return s;
}

}  // namespace fmha
