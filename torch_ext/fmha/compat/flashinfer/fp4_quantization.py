"""Reading FP4 values back. fmha has none of FlashInfer's other quantization."""

from torch import Tensor

from fmha._core.dtypes import E4M3, E8M0, FP4
from fmha._utils.conversions import decode, descaled
from fmha._utils.errors import refuse
from fmha.compat._adapter import check_choice


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """`[M, K / 2]` bytes as fp32 `[M, K]` on the CPU. `ufp8_type` is 1 for E4M3 scales, and 0 for E8M0."""
    refuse(is_sf_swizzled_layout=is_sf_swizzled_layout, is_sf_8x4_layout=is_sf_8x4_layout)
    check_choice("ufp8_type", ufp8_type, 0, 1)
    values = decode(e2m1_tensor.cpu().view(FP4))
    scales = decode(ufp8_scale_tensor.cpu().view(E4M3 if ufp8_type else E8M0))
    values = descaled(values, scales.reshape(len(values), values.shape[1] // sf_vec_size))
    return (values if global_scale_tensor is None else values * global_scale_tensor.cpu()).float()
