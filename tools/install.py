"""`make install`: makes .venv, with fmha editable in it. Needs only the standard library.

If the Python that runs this has a ROCm or CUDA torch, the environment borrows it.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / "bin" / "python"
DEFAULT_TORCH = "torch==2.13.0"

_FIND_GPU_TORCH = """
import pathlib, torch
if torch.version.hip or torch.version.cuda:
    print(pathlib.Path(torch.__file__).parents[1])
    print(torch.__version__)
    print(torch.__version__ >= "2.10.0a0")
"""


def ask(python: str | Path, program: str) -> list[str]:
    return subprocess.run([python, "-c", program], capture_output=True, text=True).stdout.splitlines()


def pip_install(*arguments: str) -> None:
    path = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    if subprocess.run(
        [PYTHON, "-m", "pip", "install", "--no-compile", *arguments],
        cwd=ROOT,
        env=os.environ | {"PATH": path},
    ).returncode:
        raise SystemExit(f"fmha: pip could not install {' '.join(arguments)}")


def provide_torch() -> None:
    own = [] if Path(sys.prefix) == ENVIRONMENT else ask(sys.executable, _FIND_GPU_TORCH)
    if own:
        folder, version, recent = own
        if recent != "True":
            raise SystemExit(f"fmha needs torch 2.10 or later, but {sys.executable} has {version}")
        [packages] = ask(PYTHON, "import sysconfig; print(sysconfig.get_path('purelib'))")
        if Path(packages, "torch").exists():
            raise SystemExit(
                f"fmha: .venv has a torch of its own, which would hide your {version}; remove .venv"
            )
        print(f"fmha: using your torch {version} from {folder}")
        Path(packages, "own_torch.pth").write_text(f"{folder}\n")
    elif not ask(PYTHON, "import torch; print(torch.__version__)"):
        pip_install("--quiet", DEFAULT_TORCH)


def main() -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    provide_torch()
    pip_install("--quiet", "--upgrade", "pip", "setuptools", "ninja", "numpy")
    print("fmha: building the library; with GPU kernels this takes several minutes", flush=True)
    pip_install("--quiet", "--no-build-isolation", "--editable", ".[test,demo,lint]")
    targets = ask(PYTHON, "import fmha, torch; print(torch.ops.fmha.built_targets() or 'none')")
    if not targets:
        raise SystemExit(
            f"fmha: the library was built but does not load; `{PYTHON} -c 'import fmha'` says why"
        )
    print(f"fmha: installed in .venv, with the CPU kernel; GPU targets: {targets[0]}")


if __name__ == "__main__":
    main()
