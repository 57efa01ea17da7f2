"""The engines' quantized cache formats, as strided views of their pools. Nothing here copies a cache.

docs/quantized.md lists the formats, and shows the calls.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fmha._core.dtypes import E4M3, E8M0, FP4, channels_per_element, value_size
from fmha.ops import Options, make_options, quantize_kv

_CHANNEL_MULTIPLE = 16
_ROW_ALIGNMENT = 4  # what a GPU needs of a quantized cache
_TAIL_DTYPE = torch.bfloat16


class Views(NamedTuple):
    """K or V as the ops take it: `[P, S, Hk, n]` each."""

    cache: Tensor
    descale: Tensor
    tail: Tensor | None = None

    @property
    def head_size(self) -> int:
        return value_size(self.cache, self.tail)

    def first(self, channels: int) -> "Views":
        """The first channels, which are V in absorbed MLA."""
        cache, descale, tail = self
        own = value_size(cache)
        if not 0 < channels <= self.head_size:
            raise ValueError(f"fmha: cannot take the first {channels} of {self.head_size} channels")
        if channels == self.head_size:
            return self
        if channels >= own:
            return Views(
                cache, descale, None if tail is None or channels == own else tail[..., : channels - own]
            )
        if isinstance(descale, Tensor) and descale.dim() == 4:
            group_size = own // descale.shape[3]
            if channels > group_size and channels % group_size:
                raise ValueError(f"fmha: the first {channels} channels end inside a group of {group_size}")
            descale = descale[..., : -(-channels // group_size)]
        return Views(cache[..., : channels // channels_per_element(cache.dtype)], descale)


def options(k: Views, v: Views) -> Options:
    """The keywords that go with `k.cache` and `v.cache` in `batch_prefill`."""
    return make_options(k_descale=k.descale, v_descale=v.descale, k_tail=k.tail, v_tail=v.tail)


def write(
    new_k: Tensor,
    new_v: Tensor,
    k: Views,
    v: Views,
    slots: Tensor,
    k_global_descale: Tensor | float | None = None,
    v_global_descale: Tensor | float | None = None,
) -> None:
    """Quantizes new keys and values into their views, in one call of `quantize_kv`."""
    quantize_kv(
        new_k,
        k.cache,
        k.descale,
        slots,
        tail=k.tail,
        global_descale=k_global_descale,
        v=new_v,
        v_cache=v.cache,
        v_descale=v.descale,
        v_tail=v.tail,
        v_global_descale=v_global_descale,
    )


@dataclass(frozen=True)
class Format:
    """How a token and head lie in a pool of bytes: as a row of values, descales and tail, in that order.

    In a planar format a page has the rows of values and tail of all its tokens, and then their descales.
    """

    name: str
    dtype: torch.dtype
    descale_dtype: torch.dtype
    group_size: int | None  # None for one descale for the whole head
    planar: bool = False
    head_size: int | None = None  # if the format has only one
    value_size: int | None = None  # if V is so many first channels of K
    tail_size: int = 0
    descale_padding: int = 0  # bytes after each token's descales
    page_multiple: int = 16  # `allocate` rounds the bytes of a page up to it

    def token_bytes(self, head_size: int | None = None) -> int:
        """The bytes of one token and head of K, or of V."""
        return sum(self._part_bytes(head_size)) + self.descale_padding

    def allocate(
        self,
        pages: int,
        page_size: int,
        heads: int = 1,
        head_size: int | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """A pool of zeros for `views`, with the padding that every device takes."""
        used = self.token_bytes(head_size)
        row = used if self.planar else used + -used % _ROW_ALIGNMENT
        page = page_size * heads * row
        pool = torch.zeros(pages, page + -page % self.page_multiple, dtype=torch.uint8, device=device)
        return pool[:, :page].unflatten(1, (page_size, heads, row))[..., :used]

    def views(self, pool: Tensor) -> Views:
        """The tensors in `pool`: `[P, S, Hk, token_bytes]` or `[P, S, token_bytes]`, in any one-byte dtype.

        The engines give a planar pool that shape too, though a token's bytes are not adjacent in it.
        """
        if pool.dim() not in (3, 4) or pool.element_size() != 1 or pool.stride(-1) != 1:
            raise ValueError(
                f"fmha: a pool of {self.name} must be bytes of shape [P, S, Hk, n] or [P, S, n] with a last "
                f"stride of 1, got {pool.dtype} {list(pool.shape)} with strides {list(pool.stride())}"
            )
        pool = pool if pool.dim() == 4 else pool.unsqueeze(2)
        values, descales, tail = self._part_bytes(self._head_size_for(pool.shape[3]))
        descale_start, tail_start = (0, values) if self.planar else (values, values + descales)

        def part(plane: int, start: int, size: int, dtype: torch.dtype) -> Tensor:
            rows = self._planes(pool, values + tail, dtype)[plane] if self.planar else self._view(pool, dtype)
            return rows[..., start // dtype.itemsize : (start + size) // dtype.itemsize]

        return Views(
            part(0, 0, values, self.dtype),
            part(1, descale_start, descales, self.descale_dtype),
            part(0, tail_start, tail, _TAIL_DTYPE) if tail else None,
        )

    def _part_bytes(self, head_size: int | None) -> tuple[int, int, int]:
        """Of the values, the descales and the tail."""
        head_size = self.head_size if head_size is None else head_size
        if head_size is None or not self._takes(head_size):
            wanted = self.head_size or f"a multiple of {self._step}"
            raise ValueError(f"fmha: the head size of {self.name} must be {wanted}, got {head_size}")
        own = head_size - self.tail_size
        groups = own // self.group_size if self.group_size else 1
        values = own // channels_per_element(self.dtype)
        return values, groups * self.descale_dtype.itemsize, self.tail_size * _TAIL_DTYPE.itemsize

    @property
    def _step(self) -> int:
        return self.group_size or _CHANNEL_MULTIPLE

    def _takes(self, head_size: int) -> bool:
        return (
            head_size == self.head_size if self.head_size else head_size > 0 and head_size % self._step == 0
        )

    def _head_size_for(self, token_bytes: int) -> int:
        if self.head_size:
            head_size, wanted = self.head_size, f"{self.token_bytes()}"
        else:
            least = self.token_bytes(self._step)
            growth = self.token_bytes(2 * self._step) - least
            head_size = max(1, 1 + (token_bytes - least) // growth) * self._step
            wanted = f"{least} plus a multiple of {growth}"
        if self.token_bytes(head_size) != token_bytes:
            raise ValueError(f"fmha: a token of {self.name} must have {wanted} bytes, got {token_bytes}")
        return head_size

    def _planes(self, pool: Tensor, row_bytes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The two parts of each page. Both keep the pool's order of tokens and heads."""
        heads_first = pool.shape[1] > 1 and pool.shape[2] > 1 and pool.stride(2) > pool.stride(1)
        ordered = pool.transpose(1, 2) if heads_first else pool
        if not ordered[:1].is_contiguous():
            raise ValueError(
                f"fmha: each page of {self.name} must be contiguous, got shape {list(pool.shape)} "
                f"with strides {list(pool.stride())}"
            )
        pages, outer, inner, token_bytes = ordered.shape
        flat, row = self._view(ordered.flatten(1), dtype), row_bytes // dtype.itemsize
        rows = flat[:, : outer * inner * row].view(pages, outer, inner, row)
        descales = flat[:, outer * inner * row :].view(
            pages, outer, inner, token_bytes // dtype.itemsize - row
        )
        return (rows.transpose(1, 2), descales.transpose(1, 2)) if heads_first else (rows, descales)

    def _view(self, whole: Tensor, dtype: torch.dtype) -> Tensor:
        """Before any slicing, since Inductor copies a strided tensor to view it in a wider dtype."""
        try:
            return whole.view(dtype)
        except RuntimeError as error:
            raise ValueError(f"fmha: a pool of {self.name} must be aligned for {dtype} ({error})") from None


_V41 = Format("deepseek_v41", E4M3, E8M0, 32, head_size=512, value_size=512)
_V41_FP4 = Format("deepseek_v41_fp4", FP4, E4M3, 16, head_size=512, value_size=512)
FORMATS = {
    form.name: form
    for form in (
        Format("fp8_ds_mla", E4M3, torch.float32, 128, head_size=576, value_size=512, tail_size=64),
        Format("fp8_ds_mla_no_rope", E4M3, torch.float32, 128, head_size=512, value_size=512),
        Format(
            "deepseek_v4",
            E4M3,
            E8M0,
            64,
            planar=True,
            head_size=512,
            value_size=512,
            tail_size=64,
            descale_padding=1,
            page_multiple=576,
        ),
        _V41,
        _V41_FP4,
        replace(_V41, name="deepseek_v41_planar", planar=True),
        replace(_V41_FP4, name="deepseek_v41_fp4_planar", planar=True),
        Format("nvfp4", FP4, E4M3, 16, planar=True),
        Format("mxfp4", FP4, E8M0, 32),
        Format("mxfp8", E4M3, E8M0, 32),
        Format("int8_per_token_head", torch.int8, torch.float32, None),
        Format("fp8_per_token_head", E4M3, torch.float32, None),
        Format("indexer_fp8", E4M3, torch.float32, 128, planar=True, head_size=128),
    )
}
# By the start of the engines' names.
_REFUSED = {
    ("nvfp4_ds_mla", "nvfp4_sm100"): "its descales are permuted",
    ("turboquant", "octave", "ultraquant", "int4"): "its values are rotated or index a codebook",
}


def get(name: str) -> Format:
    """The format of that name. Raises NotImplementedError for one that no views can describe."""
    for prefixes, reason in _REFUSED.items():
        if name.startswith(prefixes):
            raise NotImplementedError(f"fmha does not support the cache format {name}: {reason}")
    if name not in FORMATS:
        raise ValueError(f"fmha: the cache format is {name!r}; accepted: {', '.join(FORMATS)}")
    return FORMATS[name]
