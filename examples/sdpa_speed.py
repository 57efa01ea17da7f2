"""Times `scaled_dot_product_attention` with torch's own flash attention and with fmha's."""

import argparse

import torch
from tabulate import tabulate
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

import fmha  # noqa: F401  (it offers "FMHA" to torch)
from fmha.bench.timing import seconds_per_call

# Requests, query heads, KV heads, rows, keys and head size.
SHAPES = {
    "causal GQA prefill, head size 128": (1, 16, 4, 2048, 2048, 128),
    "causal GQA prefill, head size 64": (1, 9, 3, 2048, 2048, 64),
    "causal prefill": (1, 12, 12, 1024, 1024, 64),
    "vision transformer": (2, 12, 12, 197, 197, 64),
    "diffusion": (1, 8, 8, 1024, 1024, 40),
    "one large head": (1, 1, 1, 1024, 1024, 256),
    "encoder with a bias": (2, 12, 12, 128, 128, 64),
    "GQA decode": (4, 32, 8, 1, 2048, 128),
    "decode": (1, 12, 12, 1, 512, 64),
    "tiny decode": (1, 4, 4, 1, 8, 16),
    "tiny decode, head size 12": (1, 4, 4, 1, 8, 12),
}


def speed_up(name: str, dtype: torch.dtype, device: torch.device, rounds: int) -> float:
    """The two take turns, and each one's fastest sample counts."""
    batch, heads, kv_heads, rows, keys, size = SHAPES[name]
    q = torch.randn(batch, rows, heads, size).to(device, dtype).transpose(1, 2)
    k, v = torch.randn(2, batch, keys, kv_heads, size).to(device, dtype).transpose(2, 3)
    bias = torch.randn(1, heads, rows, keys).to(device, dtype) if "bias" in name else None

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, bias, is_causal="causal" in name, enable_gqa=True)

    stock, ours = [], []
    for _ in range(rounds):
        expected = attend()
        stock.append(seconds_per_call([attend], device))
        attention.activate_flash_attention_impl("FMHA")
        torch.testing.assert_close(attend(), expected, atol=0.03, rtol=0.03)
        ours.append(seconds_per_call([attend], device))
        attention.restore_flash_attention_impl()
    return min(stock) / min(ours)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls with this in their name")
    args = parser.parse_args()
    if args.rounds < 1 or not (names := [name for name in SHAPES if args.only in name]):
        parser.error(f"--rounds must be at least 1, and --only part of one of: {'; '.join(SHAPES)}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    rows = [
        [name, *(f"{speed_up(name, dtype, device, args.rounds):.2f}x" for dtype in dtypes)] for name in names
    ]
    print(f"{device}, {torch.get_num_threads()} threads")
    print(tabulate(rows, ["speed-up", *map(str, dtypes)], "github"))


if __name__ == "__main__":
    main()
