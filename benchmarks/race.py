"""Timing contenders in turns, and the limits of the hardware."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from benchmarks.process import QUICKEST, report


class Contender(NamedTuple):
    work: Callable[[Sequence], Sequence]  # a result for each item
    every: int = 1  # a slow one is timed on every n-th item


class Lap(NamedTuple):
    rate: float  # items a second
    results: Sequence
    every: int


def race(items: Sequence, contenders: dict[str, Contender], turns: int = 3) -> dict[str, Lap]:
    """The best of some turns, after one item to warm up. Long turns are not repeated."""
    laps: dict[str, Lap] = {}
    for turn in range(turns):
        for name, (work, every) in contenders.items():
            own = items[::every]
            if name in laps and len(own) / laps[name].rate > 12 / turn**2:
                continue
            if not turn:
                work(own[:1])
            time.sleep(0.2)  # the last one's threads stop spinning
            start = time.perf_counter()
            results = work(own)
            lap = Lap(len(own) / (time.perf_counter() - start), results, every)
            laps[name] = max(lap, laps.get(name, lap), key=lambda each: each.rate)
    return laps


def show(
    title: str,
    laps: dict[str, Lap],
    unit: str,
    targets: dict[str, dict[str, float]],
    quality: Callable[[Lap], str],
    ceilings: dict[str, float],  # in items a second, for our own contenders
    per_item: float = 1,
) -> None:
    print(title)
    for name, lap in laps.items():
        share = f"; {lap.rate / ceilings[name]:.0%} of the ceiling" if name in ceilings else ""
        report(f"  {name}", f"{lap.rate * per_item:9,.1f} {unit}; {quality(lap)}{share}")
        for peer, target in targets.get(name, {}).items():
            ratio = lap.rate / laps[peer].rate
            report(f"    against {peer}", f"{ratio:9.2f}x", f"{target}x", ratio >= target)


def _best_seconds(work: Callable[[], object], turns: int = 8) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(turns))


@cache
def operations_a_second(precision: str) -> float:
    """Of oneDNN, on a large product."""
    x, weight = torch.randn(2048, 768), torch.randn(3072, 768)
    if precision == "int8":
        x, weight = x.to(torch.int8), weight.to(torch.int8)
        seconds = _best_seconds(lambda: torch._int_mm(x, weight.T), 30)
    else:
        x, weight = x.to(QUICKEST), weight.to(QUICKEST)
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, 2048)
        product = torch.ops.mkldnn._linear_pointwise
        seconds = _best_seconds(lambda: product(x, weight, None, "none", [], ""), 30)
    return 2 * 2048 * 768 * 3072 / seconds


@cache
def bytes_a_second() -> float:
    numbers = torch.ones(1 << 27)
    return numbers.nbytes / _best_seconds(numbers.sum)


def ceilings(operations: float, weights_read: float = 0) -> dict[str, float]:
    """Items a second, if each takes so many operations and reads so many weights from memory."""
    sizes = {"auto": QUICKEST.itemsize}
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # else torch has no quick int8 product
        sizes["int8"] = 1
    return {
        name: 1
        / max(operations / operations_a_second(name), size * weights_read / bytes_a_second())
        for name, size in sizes.items()
    }
