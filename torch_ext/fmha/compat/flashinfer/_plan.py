"""What `plan` leaves for `run`."""

from dataclasses import dataclass

from torch import Tensor

from fmha import ops
from fmha._core.dtypes import FP4, value_size
from fmha._utils.varlen import seqlens_k_of
from fmha.compat._adapter import attend_paged, into

from ._arguments import DType, as_dtype
from ._nvfp4 import is_nvfp4


class Layer:
    """The sizes and dtypes that a plan was made for."""

    def __init__(
        self,
        heads: tuple[int, int],
        head_sizes: tuple[int, int | None],
        page_size: int,
        dtypes: tuple[DType, DType | None, DType | None],
    ) -> None:
        (q_heads, kv_heads), (qk_size, v_size), (q, kv, out) = heads, head_sizes, dtypes
        self.page_size = page_size
        self.shapes = (
            (q_heads, qk_size),
            (page_size, kv_heads, qk_size),
            (page_size, kv_heads, v_size or qk_size),
        )
        self.q_dtype = as_dtype("q_data_type", q)
        self.kv_dtype = as_dtype("kv_data_type", kv or q)
        if is_nvfp4(self.kv_dtype):
            self.kv_dtype = FP4
        self.out_dtype = as_dtype("o_data_type", out or ("bfloat16" if self.q_dtype.itemsize == 1 else q))

    def check(self, q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
        shapes = tuple((*x.shape[1:-1], value_size(x)) for x in (q, k_cache, v_cache))
        if shapes != self.shapes:
            raise ValueError(
                f"fmha: q's (heads, size) and K's and V's (page size, heads, size) are {shapes}, "
                f"but plan() and kv_layout say {self.shapes}"
            )
        is_descaled = self.q_dtype.itemsize == 1 and q.dtype == self.out_dtype  # by `descaled_queries`
        if (q.dtype != self.q_dtype and not is_descaled) or k_cache.dtype != self.kv_dtype:
            raise ValueError(
                f"fmha: q is {q.dtype} and the cache {k_cache.dtype}, but plan() has "
                f"q_data_type={self.q_dtype} and kv_data_type={self.kv_dtype}"
            )


@dataclass
class Plan:
    qo_indptr: Tensor
    page_table: Tensor | None  # None for ragged keys
    options: ops.Options
    layer: Layer
    scales_per_token: bool

    def kv_lens(self) -> Tensor:
        return seqlens_k_of(self.options, self.layer.page_size)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, out: Tensor | None, options: ops.Options
    ) -> tuple[Tensor, Tensor]:
        """The op's results, with `out` in the planned dtype."""
        dtype = self.layer.out_dtype
        if out is None:
            out = q.new_empty((*q.shape[:2], value_size(v)), dtype=dtype)
        if out.dtype == dtype != q.dtype and min(dtype.itemsize, q.element_size()) > 1:
            result, lse = attend_paged(q, k, v, self.qo_indptr, table, **options)  # it writes q's dtype
            return into(out, result), lse
        return attend_paged(q, k, v, self.qo_indptr, table, out, **options)


def planned(plan: Plan | None) -> Plan:
    if plan is None:
        raise RuntimeError("fmha: call plan() before run()")
    return plan
