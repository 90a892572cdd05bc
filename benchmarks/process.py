"""Running and measuring a whole process."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from headway.runtime import has_bf16

# Emulated bf16 would only slow a tuned peer down.
BF16 = has_bf16(torch.device("cpu"))
QUICKEST = torch.bfloat16 if BF16 else torch.float32
# What the headway command sets for itself, given to its peers too.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 29), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
_ALLOCATOR["THP_MEM_ALLOC_ENABLE"] = "1"


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def run(
    module: str,
    *arguments: object,
    watch: Callable[[subprocess.Popen[str]], None] | None = None,
    environment: dict[str, str] | None = None,
) -> Finished:
    """`python -m module arguments`. `watch` may read its standard error and interrupt it."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if watch else None,
        text=True,
        env=os.environ | ({} if module == "headway" else _ALLOCATOR) | (environment or {}),
        cwd=Path(__file__).parent.parent,
    ) as process:
        if watch:
            watch(process)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != (130 if watch else 0):
        sys.exit(f"{module} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(output, time.perf_counter() - start, usage.ru_maxrss * unit)


def train(data: Path, out: Path, *options: object) -> Finished:
    return run(
        "headway", "train", "generate", data, "--out", out, "--overwrite", "--quiet", *options
    )


def compile_kernels() -> None:
    """They compile once on a machine, which is no part of any one run."""
    from headway import kernels
    from headway.config import Config
    from headway.engine.inference import new_engine
    from headway.options import RuntimeOptions
    from headway.runtime import Runtime

    with kernels.tuned():
        new_engine(Config(d_model=32, num_heads=1, d_ff=32), "fp32", Runtime(RuntimeOptions()))


def report(name: str, figures: str, target: str = "", met: bool = True) -> None:
    verdict = f"  [{target}: {'met' if met else 'MISSED'}]" if target else ""
    print(f"{name:44} {figures}{verdict}", flush=True)
