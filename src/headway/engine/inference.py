"""Choosing how a job without gradients is done: its arithmetic, and whether on the engine."""

import ctypes
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import nn

from headway import kernels
from headway.config import Config
from headway.engine.graphs import Graphs
from headway.engine.slots import Slots
from headway.errors import OptionError
from headway.kernels import plain
from headway.kernels.cached import is_compiled, mark_compiled
from headway.kernels.products import OneDNNWeights, Weights, casting, fixed_weights
from headway.nn import Cache, Packed, Transformer
from headway.nn.modes import evaluating
from headway.runtime import Runtime, deferring_ctrl_c, has_bf16, memory_bytes

if TYPE_CHECKING:
    from headway.engine.engine import Engine

_LARGE = 8e6  # weights in the layers; fewer stay in the CPU's cache, even in fp32
_FEW_ROWS = 128  # below this, converting a weight to bf16 costs more than its product saves
_SECONDS_TO_LOAD = 0.7  # of Numba and the compiled kernels
_LONG = 3.0  # seconds, in plain PyTorch
_VALUES_AT_ONCE = 320 * 768  # of a thread's share of a pass, which stays in the CPU's cache


@dataclass
class _Kept:
    engines: dict[str, Engine] = field(default_factory=dict)  # by arithmetic
    seconds: float = 0.0  # spent without one
    only: str | None = None  # the arithmetic of an engine that has taken the weights over
    idle_graphs: dict[bool, Graphs] = field(default_factory=dict)  # by whether they are in bf16


_kept: WeakKeyDictionary[Transformer, _Kept] = WeakKeyDictionary()


def keep(network: Transformer) -> None:
    """Promise that these weights will not change, so that an engine can serve job after job."""
    _kept.setdefault(network, _Kept())


def straight_to_engine(
    read: Callable[..., Transformer], config: Config, runtime: Runtime
) -> Transformer:
    """A network that is only for inference, and may lack its fp32 weights.

    `read` is given a function to call on each weight, so they need never all be in memory.
    """
    arithmetic, is_large = runtime.arithmetic, config.layers * config.layer_weights > _LARGE
    if arithmetic == "fp32":  # a job that asks for it may be a short one, and need no engine
        is_ready = runtime.device.type == "cpu" and is_compiled("inference")
        always = is_large and is_ready and runtime.precision == "auto"
    else:
        always = is_large and not _better_in_torch(runtime, many_rows=True)
    engine = new_engine(config, arithmetic, runtime) if always or arithmetic == "int8" else None
    if not engine and arithmetic == "int8":
        raise OptionError("int8 does not work on this CPU. Leave out --precision.")
    with runtime.active():
        network = read(engine.take_over if engine else lambda *_: None)
    if engine:
        _kept[network] = _Kept({arithmetic: engine}, only=arithmetic)
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc would keep the memory that the fp32 weights passed through
    return network


def release(network: Transformer) -> None:
    _kept.pop(network, None)


def new_engine(config: Config, arithmetic: str, runtime: Runtime) -> Engine | None:
    if not is_compiled("inference"):
        runtime.note("Compiling the CPU kernels. This takes some seconds, and is done only once.")
    with deferring_ctrl_c() as ctrl_c:  # Numba would swallow it, or be left half imported
        from headway.engine.engine import Engine

        sound = _is_sound(arithmetic)
    if ctrl_c.is_set():
        raise KeyboardInterrupt
    return Engine(config, arithmetic) if sound else None


@cache
def _is_sound(arithmetic: str) -> bool:
    """The engine is compiled on the user's machine, for the user's CPU, so it is tried there."""
    from headway.engine.engine import Engine

    config = Config(d_model=64, num_heads=2, d_ff=32, vocab_size=50, decoder_layers=1, max_len=40)
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        network, tokens = Transformer(config).float(), Packed.of([range(37), range(3)])
        with torch.no_grad(), kernels.tuned(False):
            with fixed_weights(Engine(config, arithmetic)):
                found = network(tokens).logits
            with fixed_weights(Weights()):
                sound = torch.allclose(found, network(tokens).logits, atol=0.1)
        sound &= Engine.ranking.likeliest(found, 1)[1][:, 0].tolist() == found.argmax(1).tolist()
    if sound:
        mark_compiled("inference")
    else:
        warnings.warn(
            "The CPU kernels are wrong on this machine; using plain PyTorch.", stacklevel=1
        )
    return sound


class Inference:
    """For a job of about so many tokens, in so many passes. Meanwhile no weight may change.

    The arithmetic follows from the job alone, so that the same call gives the same result.
    """

    def __init__(
        self, network: Transformer, runtime: Runtime, tokens: float, passes: float = 0
    ) -> None:
        self.network, self.runtime, config = network, runtime, network.config
        self._kept, weights = _kept.get(network), config.layers * config.layer_weights
        passes = max(passes, tokens / runtime.tokens_at_once)
        seconds = 2 * tokens * weights / 2e11 + passes * (4 * weights / 3e10 + config.layers * 3e-4)

        lasting = self._kept is not None and runtime.device.type == "cpu"
        if lasting:
            worth_rounding = seconds > _LONG or weights > _LARGE
        else:  # in training, the layers may hold their matrices in bf16
            halved = any(weight.dtype == torch.bfloat16 for weight in network.parameters())
            worth_rounding = halved or tokens >= _FEW_ROWS
        arithmetic = runtime.arithmetic
        if runtime.precision == "auto" and not worth_rounding:
            arithmetic = "fp32"
        many_rows = tokens > max(2048, _FEW_ROWS * passes)
        if self._kept and self._kept.only:
            self.engine: Engine | None = self._kept.engines[self._kept.only]
        elif arithmetic == "bf16" and _better_in_torch(runtime, many_rows):
            self.engine = None
        else:
            self.engine = self._engine(arithmetic, seconds)
        if arithmetic == "int8" and not self.engine:
            raise OptionError("int8 needs the network in fp32, with no hooks or foreign modules.")
        runtime.latest_arithmetic = (self._kept and self._kept.only) or arithmetic
        self._bf16 = not self.engine and arithmetic == "bf16"
        self._weights = self.engine or (OneDNNWeights() if passes > 4 else Weights())
        self._tuned = kernels.are_tuned() or (not self.engine and runtime.has_time_to_tune(seconds))
        self._replays = bool(self.engine and self.engine.replays)
        cached = max(320, _VALUES_AT_ONCE // config.d_model)
        cached *= runtime.threads or torch.get_num_threads()
        self.tokens_at_once = cached if self._replays else runtime.tokens_at_once
        self.ranking: Any = self.engine.ranking if self.engine else plain
        self._pool: Any = None

    @classmethod
    def without_end(cls, network: Transformer, runtime: Runtime) -> Inference:
        """For small passes, so many that any preparation repays itself."""
        return cls(network, runtime, tokens=1e9, passes=1e9)

    def _engine(self, arithmetic: str, seconds: float) -> Engine | None:
        runtime, kept = self.runtime, self._kept
        if runtime.device.type != "cpu":
            return None
        if kept and arithmetic in kept.engines:
            return kept.engines[arithmetic]
        compiled = is_compiled("inference")
        if kept:  # in fp32 both ways agree, so the engine can wait until it has been missed
            enough = _SECONDS_TO_LOAD if compiled else _LONG
            wanted = arithmetic != "fp32" or kept.seconds + seconds > enough
        else:
            wanted = seconds > _LONG and (compiled or not runtime.has_deadline)
        if arithmetic != "int8" and not (wanted and _has_room_for_a_copy(self.network)):
            return None
        if not _is_as_built(self.network):
            return None
        engine = new_engine(self.network.config, arithmetic, runtime)
        return kept.engines.setdefault(arithmetic, engine) if kept and engine else engine

    def new_cache(self) -> Any:
        """A `Cache`, or the engine's form of one."""
        if graphs := self._graphs:
            return Slots(graphs.pool)
        if not (self.engine and self._replays):
            return Cache()
        from headway.engine.pages import Pages

        self._pool = self._pool or self.engine.pool()
        return Pages(self._pool)

    @cached_property
    def _graphs(self) -> Graphs | None:
        """Ours alone while we last, and then the next job's."""
        if self.runtime.device.type != "cuda" or not _is_as_built(self.network):
            return None
        idle, dtype = (
            (self._kept or _Kept()).idle_graphs,
            torch.bfloat16 if self._bf16 else torch.float32,
        )
        self._weights = graphs = idle.pop(self._bf16, None) or Graphs(
            self.network.config, dtype, self.runtime.device
        )
        finalize(self, idle.setdefault, self._bf16, graphs)
        return graphs

    @contextmanager
    def active(self) -> Iterator[None]:
        started = time.perf_counter()
        with (
            torch.no_grad(),
            self.runtime.active(),
            nullcontext() if self._kept else evaluating(self.network),
            casting(self.runtime.device.type, self._bf16),
            kernels.tuned(self._tuned),
            fixed_weights(self._weights),
        ):
            yield
        if self._kept:
            self._kept.seconds += time.perf_counter() - started


def _better_in_torch(runtime: Runtime, many_rows: bool) -> bool:
    """Of bf16. Only oneDNN can emulate it, and only it can use AMX, which many rows gain from."""
    has_amx = bool(torch.cpu.get_capabilities().get("amx_bf16"))
    return runtime.device.type != "cpu" or not has_bf16(runtime.device) or (has_amx and many_rows)


def _has_room_for_a_copy(network: Transformer) -> bool:
    return not 0 < memory_bytes() < 3 * sum(weight.nbytes for weight in network.parameters())


def _is_as_built(network: Transformer) -> bool:
    """A recording would skip hooks, and knows only our own modules, between which all is fp32."""
    return all(stack.embedding.weight.dtype == torch.float32 for stack in network.stacks) and all(
        (
            type(module).__module__.startswith("headway.nn")
            or type(module) in (nn.Identity, nn.ModuleList, nn.Embedding)
        )
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for stack in network.stacks
        for module in stack.modules()
    )
