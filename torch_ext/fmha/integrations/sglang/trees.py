"""The tree of draft tokens that a target model verifies: n rows for each request, after its cached keys."""

from dataclasses import dataclass

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor

from fmha._utils.varlen import cu_seqlens_of


@dataclass
class Tree:
    mask: Tensor
    mask_indptr: Tensor
    seqlens_k: Tensor  # with the tree
    size: int

    @classmethod
    def of(cls, mask: Tensor, seqlens_k: Tensor, size: int, most_keys: int) -> "Tree":
        """From SGLang's mask. `most_keys` bounds the sum of `seqlens_k`."""
        tree, cells = cls(mask, cu_seqlens_of(seqlens_k * size), seqlens_k, size), most_keys * size
        if default_tree_mask_mode() == TreeMaskMode.QLEN_ONLY:  # a CPU's has no columns for the cached keys
            tree.mask = mask.new_ones(cells)
            tree.mask[tree._draft_cells().flatten()[: len(mask)]] = mask
        elif len(mask) < cells:  # padding requests have no part in it
            tree.mask = torch.nn.functional.pad(mask, (0, cells - len(mask)), value=True)
        else:
            tree.mask = mask[:cells]
        return tree

    def key_spans(self, window: int, chunk: int) -> Tensor:
        """The keys in each row's window and chunk, which go by its depth in the tree and not by its index."""
        # Ancestors come in the order of their depth, so this counts the depths up to each draft token.
        ancestors = self.mask[self._draft_cells()].cumsum(2)
        cached = self.seqlens_k[:, None] - self.size
        positions = cached + ancestors[..., -1] - 1
        first = positions // chunk * chunk if chunk else torch.zeros_like(positions)
        if window >= 0:
            first = first.maximum(positions - window)
        first = first.minimum(cached) + (ancestors <= (first - cached)[..., None]).sum(2)
        last = cached + torch.arange(self.size, device=first.device)
        return torch.stack([first, last], 2).flatten(0, 1)

    def _draft_cells(self) -> Tensor:
        """`[B, n, n]`: where in the mask each row meets each draft token."""
        index = torch.arange(self.size, device=self.mask.device)
        row_ends = self.mask_indptr[:-1, None] + self.seqlens_k[:, None] * (index + 1)
        return row_ends[..., None] + (index - self.size)
