"""Where and how arithmetic is done: device, precision and threads."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import torch

from headway import kernels
from headway.errors import OptionError
from headway.options import RuntimeOptions
from headway.team import Team, place_in_job


class Runtime:
    def __init__(self, options: RuntimeOptions, team: Team | None = None) -> None:
        self.team = team or Team()  # whose processes share the work of scoring
        self.quiet, self.threads = options.quiet or not self.team.is_first, options.threads
        self.device = device_for(options)
        self.precision = options.precision or "auto"
        self.bf16 = self.precision == "bf16" or (self.precision == "auto" and has_bf16(self.device))
        self.has_deadline = bool(getattr(options, "minutes", None))
        if self.precision == "int8" and self.device.type != "cpu":
            raise OptionError(
                "--precision int8 is for the CPU. Leave it out, or pass --device cpu."
            )
        if self.device.type == "mps" and options.device in (None, "auto") and not self.quiet:
            _say_mps_is_untested()
        self.dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.latest_arithmetic = self.arithmetic  # of a job; in auto, a small one stays in fp32
        # Larger passes leave the CPU's cache and gain nothing.
        self.tokens_at_once = 2048 if self.device.type == "cpu" else 32768

    def __str__(self) -> str:
        threads = self.threads or torch.get_num_threads()
        place = f"{threads} CPU thread{'s' * (threads > 1)}"
        place = place if self.device.type == "cpu" else self.device.type
        return f"{self.team.size} x " * (self.team.size > 1) + f"{place}, {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        return "int8" if self.precision == "int8" else "bf16" if self.bf16 else "fp32"

    def note(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use our number of threads, and hand the caller's back afterwards."""
        before = torch.get_num_threads()
        changed = self.threads not in (None, before)
        if changed:
            torch.set_num_threads(self.threads or before)
        try:
            yield
        finally:
            if changed:
                torch.set_num_threads(before)

    @contextmanager
    def own_random_state(self) -> Iterator[None]:
        devices = [] if self.device.type == "cpu" else [self.device.index or 0]
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            yield

    def seed(self, seed: int) -> None:
        """Only our device: seeding all that torch knows of would be too slow for every step."""
        seed_with = (
            torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed
        )
        seed_with(seed)

    def autocast(self) -> torch.autocast:
        """Multiply in our precision. Weights and the residual stream stay in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def memory(self) -> int:
        """In bytes, or 0 if unknown. On CUDA, only what is free."""
        return (
            torch.cuda.mem_get_info(self.device)[0]
            if self.device.type == "cuda"
            else memory_bytes()
        )

    def has_time_to_tune(self, seconds: float) -> bool:
        """The CPU kernels take about ten seconds to compile, once, and under one to load."""
        return self.device.type == "cpu" and (seconds > 30 or (seconds > 3 and kernels.compiled()))

    def repays_tuning(self, operations: float, cheap_to_start: bool = False) -> bool:
        return self.device.type == "cpu" and operations > (1e11 if cheap_to_start else 2e12)

    def training_rate(self, tuned: bool, width: int = 0) -> float:
        """Operations a second over whole steps, which reach only a share of a product's rate."""
        share = gain_of_width(width) * (0.45 if tuned else 0.25)
        return self.team.size * self._product_rate * share

    @cached_property
    def _product_rate(self) -> float:
        """Measured, on a matrix product of the size that small models have."""
        rows = torch.ones(2048, 256, dtype=self.dtype, device=self.device)
        weight, seconds = rows[:512], []
        for _ in range(12):
            start = time.perf_counter()
            (rows @ weight.T)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        return 2 * rows.numel() * len(weight) / sorted(seconds)[3]


@cache
def _say_mps_is_untested() -> None:
    print("Using mps, on which Headway is untested. --device cpu avoids it.", file=sys.stderr)


@contextmanager
def deferring_ctrl_c() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the step can finish. A second one interrupts."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note_press(*details: Any) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    before = signal.signal(signal.SIGINT, note_press)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def gain_of_width(width: int) -> float:
    """In a wide model, less of the time goes to anything but products."""
    return 1.6 if width >= 384 else 1.0


def memory_bytes() -> int:
    with suppress(AttributeError, ValueError, OSError):  # not every system will say
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 0


def check_memory(needed: float, what: str, way_out: str) -> None:
    if 0 < (memory := memory_bytes()) < needed:
        raise OptionError(
            f"{what} would take {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f} GB of memory. {way_out}."
        )


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has a class for it."""
    said = isinstance(error, RuntimeError) and re.search(
        "out of memory|allocate memory", str(error)
    )
    return bool(said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def device_for(options: RuntimeOptions) -> torch.device:
    name, (_, local_rank, processes) = options.device or "auto", place_in_job()
    if name == "cpu" or (name == "auto" and options.precision == "int8"):
        return torch.device("cpu")
    cards = [f"cuda:{n}" for n in range(torch.cuda.is_available() and torch.cuda.device_count())]
    has_mps = processes == 1 and torch.backends.mps.is_available()  # processes cannot share it
    present = ["cuda"] * bool(cards) + cards + ["mps"] * has_mps + ["cpu"]
    if (name := present[0] if name == "auto" else name) not in present:
        choices = ", ".join(present)
        raise OptionError(f"--device {name} is not available. This machine has: {choices}.")
    if name.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise OptionError("Each process needs a GPU of its own. Leave out --device.")
    if name == "cuda" and local_rank >= len(cards):
        raise OptionError(f"Each process needs a GPU, and there are {len(cards)}. Start fewer.")
    if name == "cuda":
        return torch.device(name, local_rank if processes > 1 else torch.cuda.current_device())
    return torch.device(name, 0) if name == "mps" else torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    )
