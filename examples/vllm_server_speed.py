"""Times a whole vLLM server with its own attention and with fmha, by vLLM's own load generator.

Run it in vLLM's environment. Arguments that it does not know go to `vllm serve`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tabulate import tabulate

VLLM = Path(sys.executable).with_name("vllm")
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
MEASURES = {
    "mean_ttft_ms": "time to first token, mean (ms)",
    "mean_tpot_ms": "time per later token, mean (ms)",
    "total_token_throughput": "throughput, in and out (tokens/s)",
}


def wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            direct.open(f"http://127.0.0.1:{port}/health").close()
            return
        except OSError:
            time.sleep(1)
    raise SystemExit("the server ended at start-up; its log is above")


def measure(args: argparse.Namespace, server_flags: list[str]) -> dict[str, float]:
    address, environment = ["--host", "127.0.0.1", "--port", str(args.port)], os.environ | QUIET
    load = f"""
        --dataset-name random --random-input-len {args.prompt_tokens} --random-output-len {args.new_tokens}
        --num-prompts {args.prompts} --max-concurrency {args.concurrency} --num-warmups 1
        --ignore-eos --temperature 0 --save-result --result-filename result.json
    """.split()
    # Without the prefix cache, since the warm-up repeats the first prompt.
    serve = [str(VLLM), "serve", args.model, *address, "--no-enable-prefix-caching", *server_flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, env=environment, stdout=sys.stderr) as server,
    ):
        try:
            wait_until_ready(server, args.port)
            bench = [str(VLLM), "bench", "serve", "--model", args.model, *address, *load]
            subprocess.run([*bench, "--result-dir", folder], env=environment, stdout=sys.stderr, check=True)
        finally:
            server.terminate()
        result = json.loads(Path(folder, "result.json").read_text())
    if result["completed"] != args.prompts:
        raise SystemExit(f"only {result['completed']} of {args.prompts} requests were answered")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--concurrency", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--port", type=int, default=8000)
    args, server_flags = parser.parse_known_args()
    own, ours = measure(args, server_flags), measure(args, [*server_flags, "--attention-backend", "FMHA"])
    rows = []
    for key, label in MEASURES.items():
        gain = own[key] / ours[key] if key.endswith("_ms") else ours[key] / own[key]
        rows.append((label, own[key], ours[key], f"{gain:.2f}x"))
    print(tabulate(rows, ["", "vLLM", "fmha", "speed-up"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
