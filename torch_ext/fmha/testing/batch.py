"""Builds paged batches that punish a stray read: exact tables, shuffled pages and poisoned dead slots."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fmha import formats
from fmha._core.dtypes import FP4
from fmha._utils.conversions import encode

from .layouts import LAYOUTS, arrange_caches, arrange_in_pools
from .paging import Window

TABLES = ("block", "csr", "csr_seqlens", "csr_tokens")
DESCALES = ("tensor", "head", "request", "page", "token")
_DEAD_ENTRY = 2**31 - 1
_WHOLE_HEAD = 1 << 20  # a group size above any head's
# Drawn values are multiplied by this and drawn descales divided, so that these dtypes use all their codes.
_GAINS = {torch.int8: 32.0, FP4: 2.0}

Values = Tensor | float | None
Indices = Tensor | Sequence[Any] | None


@dataclass
class Batch:
    """One call's arguments: `fmha.batch_prefill(*batch.args, **batch.options)`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    options: dict[str, Any]

    @property
    def args(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k_cache, self.v_cache, self.cu_seqlens_q, self.page_table

    def replace(self, **changes: Any) -> "Batch":
        """A batch with the named tensors or options changed, sharing the others."""
        names = ("q", "k_cache", "v_cache", "cu_seqlens_q", "page_table")
        q, k, v, starts, table = (changes.pop(name, getattr(self, name)) for name in names)
        return Batch(q, k, v, starts, table, self.options | changes)

    def to(self, device: torch.device | str) -> "Batch":
        """The batch on `device`, with the same strides, offsets and shared storage."""
        q, k, v, starts, table, *values = move([*self.args, *self.options.values()], device)
        return Batch(q, k, v, starts, table, dict(zip(self.options, values, strict=True)))


def move(values: Iterable[Any], device: torch.device | str) -> list[Any]:
    """Moves the tensors among `values`. Unlike `Tensor.to`, it keeps views as views of one storage."""
    return _transfer(values, torch.empty(0, device=device).device)


def copy_of(values: Iterable[Any]) -> list[Any]:
    """Likewise, it copies the tensors with all of their storages."""
    return _transfer(values, None)


def _transfer(values: Iterable[Any], device: torch.device | None) -> list[Any]:
    storages: dict[int, Any] = {}

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.device == device:
            return value
        source = value.untyped_storage()
        if source.data_ptr() not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=value.device).set_(source)
            storages[source.data_ptr()] = whole.to(device or value.device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=value.dtype, device=device or value.device)
        return view.set_(storages[source.data_ptr()], value.storage_offset(), value.shape, value.stride())

    return [moved(value) for value in values]


def make_batch(
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    heads: int = 4,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    v_head_dim: int | None = None,
    v_inside_k: bool = False,
    page_size: int = 16,
    dtype: torch.dtype = torch.float16,
    cache_dtype: torch.dtype | None = None,
    cache_format: str | None = None,
    group_size: int | None = None,
    descale_dtype: torch.dtype = torch.float32,
    tail_dim: int = 0,
    v_tail_dim: int = 0,
    tail_dtype: torch.dtype = torch.bfloat16,
    layout: str = "nhd",
    table: str = "block",
    index_dtype: torch.dtype = torch.int32,
    pool_pages: int | None = None,
    table_slack: int = 0,
    padding_rows: int = 0,
    shuffle: bool = True,
    poison: float = torch.nan,
    q: Values = None,
    k: Values = None,
    v: Values = None,
    q_descale: str | Tensor | None = None,
    k_descale: str | Tensor | None = None,
    v_descale: str | Tensor | None = None,
    out_scale: Values = None,
    q_offsets: Sequence[int] | None = None,
    mask_density: float | None = None,
    key_spans: Indices = None,
    key_indices: Indices = None,
    top_k: int | tuple[int, int] | None = None,
    seed: int = 0,
    **options: Any,
) -> Batch:
    """A batch on torch's default device, with request b of `q_lens[b]` rows and `kv_lens[b]` keys.

    `q`, `k` and `v` give the stored values, broadcast to `[tokens of all requests, heads, size]`; the default
    is standard normal. A descale is a tensor or a name from `DESCALES`. With `v_inside_k`, V is the first
    channels of K, as in absorbed MLA. `key_spans` and `key_indices` may be nested lists. `top_k`, n or
    `(Hk, n)`, draws `key_indices`: distinct blocks of each row's request, and -1 where those run out.
    Other keywords go to the op.

    `group_size` draws a descale in `descale_dtype` for each group of so many channels, for K and V unless
    they have another. The last `tail_dim` of K's `head_dim` (64) channels lie in `k_tail`, and the last
    `v_tail_dim` of V's in `v_tail`. A V inside K has K's groups and tail. `cache_format`, a name from
    `fmha.formats`, chooses all those and the dtypes, and puts the tensors in one pool as its engine does.

    The values depend on `seed`, the sizes and the kind of device, not on `layout`, `table`, `pool_pages`,
    `shuffle` or `poison`.
    """
    if cache_format is not None:
        if (
            cache_dtype
            or group_size
            or tail_dim
            or v_tail_dim
            or k_descale is not None
            or v_descale is not None
        ):
            raise ValueError("cache_format chooses the cache's dtype, descales and tails; give none of those")
        form = formats.get(cache_format)
        cache_dtype, descale_dtype, tail_dim = form.dtype, form.descale_dtype, form.tail_size
        head_dim, group_size = head_dim or form.head_size or 64, form.group_size or _WHOLE_HEAD
        form.token_bytes(head_dim)  # which names a head size that it cannot have
        if form.value_size:
            kv_heads, v_head_dim, v_inside_k = kv_heads or 1, v_head_dim or form.value_size, True
    head_dim = head_dim or 64
    kv_heads, v_head_dim, cache_dtype = kv_heads or heads, v_head_dim or head_dim, cache_dtype or dtype
    page_counts = [-(-kv_len // page_size) for kv_len in kv_lens]
    first_pages = [0, *accumulate(page_counts)]
    pool_pages = first_pages[-1] if pool_pages is None else pool_pages
    if len(q_lens) != len(kv_lens):
        raise ValueError(f"q_lens has {len(q_lens)} requests and kv_lens has {len(kv_lens)}")
    if pool_pages < first_pages[-1]:
        raise ValueError(f"pool_pages is {pool_pages}, but the requests need {first_pages[-1]}")
    for name, value, accepted in (("layout", layout, LAYOUTS), ("table", table, TABLES)):
        if value not in accepted:
            raise ValueError(f"{name} is {value!r}; accepted: {', '.join(accepted)}")
    if table == "csr_tokens" and page_size != 1:
        raise ValueError(f"table 'csr_tokens' needs page_size 1, not {page_size}")
    if v_inside_k and (v is not None or v_head_dim > head_dim or layout == "vectorized"):
        raise ValueError(
            "v_inside_k needs no v, a v_head_dim up to head_dim, and a layout that is not vectorized"
        )
    if top_k is not None and key_indices is not None:
        raise ValueError("give one of top_k and key_indices, not both")

    def indices(numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=index_dtype)

    for name, chosen in (("key_spans", key_spans), ("key_indices", key_indices)):
        if chosen is not None:
            options[name] = chosen if isinstance(chosen, Tensor) else indices(chosen)

    device = torch.get_default_device()
    random = torch.Generator(device).manual_seed(seed)
    page_ids = torch.arange(pool_pages)
    if shuffle:
        page_ids = torch.randperm(pool_pages, generator=torch.Generator(device).manual_seed(seed))
    page_ids = page_ids[: first_pages[-1]]

    # `slots` numbers the live slots as if all pages lay end to end; `tokens` are their rows in k and v.
    window = Window.from_options(options)
    offsets = [n - m for m, n in zip(q_lens, kv_lens, strict=True)] if q_offsets is None else q_offsets
    spans = [None] * len(q_lens) if key_spans is None else options["key_spans"][: sum(q_lens)].split(q_lens)
    requests = zip(offsets, q_lens, kv_lens, spans, strict=True)
    live = [window.live_keys(offset, m, n, device, own_spans) for offset, m, n, own_spans in requests]
    slots = _concatenate(live, [page * page_size for page in first_pages])
    tokens = _concatenate(live, [0, *accumulate(kv_lens)])
    live_pages = slots // page_size

    def values(given: Values, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=random)
        return drawn if given is None else torch.as_tensor(given, dtype=torch.float32).expand(shape)

    def paged(live_values: Tensor, slots_per_page: int = page_size) -> Tensor:
        pool = torch.full((pool_pages, slots_per_page, *live_values.shape[1:]), poison, dtype=torch.float32)
        pool[page_ids[live_pages], slots % slots_per_page] = live_values
        return pool

    def descale(form: str) -> Tensor:
        rows = {"request": len(q_lens), "page": first_pages[-1], "token": sum(kv_lens)}.get(form, 1)
        drawn = 0.5 + torch.rand(rows, kv_heads, generator=random)
        if form in ("page", "token"):
            return paged(drawn[live_pages], 1) if form == "page" else paged(drawn[tokens])
        if form not in DESCALES:
            raise ValueError(f"a descale is {form!r}; accepted: a tensor, {', '.join(DESCALES)}")
        return drawn if form == "request" else drawn[0] if form == "head" else drawn[0, :1]

    def stored(given: Values, size: int, tail_size: int, gain: float) -> tuple[Tensor, Tensor | None]:
        pool = paged(values(given, sum(kv_lens), kv_heads, size)[tokens])
        own, tail = pool.split([size - tail_size, tail_size], -1)
        if cache_dtype in _GAINS:  # they have no NaN, so the poison is their largest value
            own = encode((own * (gain if given is None else 1)).nan_to_num(torch.inf), cache_dtype)
        return own.to(cache_dtype).contiguous(), tail.to(tail_dtype).contiguous() if tail_size else None

    def group_descale(channels: int, gain: float) -> Tensor:
        assert group_size is not None
        if channels % min(group_size, channels):
            raise ValueError(f"group_size is {group_size}, which does not divide {channels} channels")
        exponents = 3 * torch.rand(sum(kv_lens), kv_heads, -(-channels // group_size), generator=random) - 2
        return paged(exponents.exp2()[tokens] / gain).to(descale_dtype)

    k_gain, v_gain = (
        _GAINS.get(cache_dtype, 1.0) if isinstance(x, str) or (x is None and group_size) else 1.0
        for x in (k_descale, v_descale)
    )
    queries = values(q, sum(q_lens), heads, head_dim)
    queries = torch.cat([queries, queries.new_full((padding_rows, heads, head_dim), poison)]).to(dtype)
    k_cache, k_tail = stored(k, head_dim, tail_dim, k_gain)
    v_cache, v_tail = (k_cache[..., :0], None) if v_inside_k else stored(v, v_head_dim, v_tail_dim, v_gain)
    if q_descale is not None:
        options["q_descale"] = descale(q_descale) if isinstance(q_descale, str) else q_descale

    def scaling(given: str | Tensor | None, channels: int, gain: float) -> Any:
        if given is None:
            return group_descale(channels, gain) if group_size and channels else None
        return descale(given) / gain if isinstance(given, str) else given

    k_side = formats.Views(k_cache, scaling(k_descale, head_dim - tail_dim, k_gain), k_tail)
    v_channels = 0 if v_inside_k else v_head_dim - v_tail_dim
    v_side = formats.Views(v_cache, scaling(v_descale, v_channels, v_gain), v_tail)
    k_side, v_side = _arranged(k_side, v_side, v_head_dim if v_inside_k else None, cache_format, layout)
    k_cache, v_cache = k_side.cache, v_side.cache
    options |= {name: x for name, x in formats.options(k_side, v_side).items() if x is not None}
    if out_scale is not None:
        options["out_scale"] = torch.as_tensor(out_scale, dtype=torch.float32)
    if q_offsets is not None:
        options["q_offsets"] = indices(q_offsets)
    if mask_density is not None:
        mask_starts = [0, *accumulate(m * n for m, n in zip(q_lens, kv_lens, strict=True))]
        options["custom_mask"] = torch.rand(mask_starts[-1], generator=random) < mask_density
        options["mask_indptr"] = indices(mask_starts)
    if top_k is not None:
        blocks = [-(-kv_len // options.get("key_block_size", 1)) for kv_len in kv_lens]
        by_row = [count for q_len, count in zip(q_lens, blocks, strict=True) for _ in range(q_len)]
        shape = (top_k,) if isinstance(top_k, int) else top_k
        options["key_indices"] = indices(_draw_lists(by_row + [0] * padding_rows, shape, random))

    entries = torch.full((first_pages[-1] + table_slack,), _DEAD_ENTRY)
    entries[live_pages] = page_ids[live_pages]
    if table == "block":
        width = max(page_counts, default=0) + table_slack
        owned = torch.arange(width) < torch.tensor(page_counts)[:, None]
        entries = torch.full(owned.shape, _DEAD_ENTRY).masked_scatter(owned, entries)
    else:
        options["kv_indptr"] = indices(first_pages)
    if table in ("block", "csr_seqlens"):
        options["seqlens_k"] = indices(kv_lens)
    elif table == "csr":
        options["kv_last_page_lens"] = indices([(kv_len - 1) % page_size + 1 for kv_len in kv_lens])

    return Batch(queries, k_cache, v_cache, indices([0, *accumulate(q_lens)]), indices(entries), options)


def _arranged(
    k: formats.Views, v: formats.Views, size_inside_k: int | None, cache_format: str | None, layout: str
) -> tuple[formats.Views, formats.Views]:
    """Dense K and V as they lie in the layout. With `size_inside_k`, V gives only its descale, if any."""
    if cache_format is not None:
        k, *rest = arrange_in_pools([k] if size_inside_k else [k, v], cache_format, layout)
        return k, k.first(size_inside_k) if size_inside_k else rest[0]
    k_cache, v_cache = arrange_caches(k.cache, v.cache, layout)
    k = k._replace(cache=k_cache)
    if size_inside_k is None:
        return k, v._replace(cache=v_cache)
    has_groups = v.descale is None and isinstance(k.descale, Tensor) and k.descale.dim() == 4
    inside = (k if has_groups else k._replace(descale=v.descale)).first(size_inside_k)
    return k, inside._replace(cache=inside.cache[...])


def _draw_lists(blocks_by_row: Sequence[int], shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    lists = torch.full((len(blocks_by_row), *shape), -1)
    for row, blocks in zip(lists, blocks_by_row, strict=True):
        ranks = torch.rand(*shape[:-1], blocks, generator=random)
        row[..., :blocks] = ranks.topk(min(blocks, shape[-1])).indices
    return lists


def _concatenate(parts: Sequence[Tensor], bases: Sequence[int]) -> Tensor:
    shifted = [part + base for part, base in zip(parts, bases, strict=False)]
    return torch.cat(shifted) if shifted else torch.zeros(0, dtype=torch.int64)
