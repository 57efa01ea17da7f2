"""FlashInfer's `ROPE_LLAMA`: the cache holds plain keys, and each call rotates them and q."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fmha import ops
from fmha._core.dtypes import FP4
from fmha._utils.conversions import dequantize
from fmha._utils.errors import refuse
from fmha._utils.varlen import locate_rows
from fmha.compat._rotary import rotate

from ._gather import gather_pages
from ._plan import Plan


@dataclass
class Rope:
    scale: float  # divides the positions
    theta: float

    def apply(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, plan: Plan, options: ops.Options
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The op's q, caches and table. Descales that lie in pages are replaced in `options`.

        Two requests may hold one page at different positions, so each entry of the table gets its own copy.
        """
        refuse(**{"pos_encoding_mode='ROPE_LLAMA' with an FP8 q": q.element_size() == 1})
        request, row, _ = locate_rows(plan.qo_indptr, len(q))
        q = self._rotated(q, (plan.kv_lens() - plan.qo_indptr.diff())[request] + row)

        is_fp4 = k_cache.dtype == FP4
        if plan.scales_per_token or is_fp4:
            given = options["k_descale"], options["v_descale"]
            assert isinstance(given[0], Tensor)
            assert isinstance(given[1], Tensor)
            _, (k_scales, v_scales) = gather_pages(table, given[0], given[1])
            options["k_descale"], options["v_descale"] = k_scales, v_scales
        if plan.page_table is not None:  # ragged keys already have a page for each entry
            table, (k_cache, v_cache) = gather_pages(table, k_cache, v_cache)
        if is_fp4:  # a rotation mixes channels that have different descales
            k_cache, v_cache = dequantize(k_cache, k_scales), dequantize(v_cache, v_scales)
            options["k_descale"] = options["v_descale"] = None
        if (kv_indptr := options.get("kv_indptr")) is not None:
            _, page, _ = locate_rows(kv_indptr, len(k_cache))
        else:
            page = torch.arange(len(k_cache), device=q.device) % max(table.shape[1], 1)
        page_size = k_cache.shape[1]
        positions = page[:, None] * page_size + torch.arange(page_size, device=q.device)
        return q, self._rotated(k_cache.to(q.dtype), positions), v_cache.to(q.dtype), table

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, x.shape[-1], 2, dtype=torch.float32, device=x.device) / x.shape[-1]
        angles = positions[..., None] * (self.theta**-exponents / self.scale)
        return rotate(x, angles.cos(), angles.sin(), interleaved=False).to(x.dtype)
