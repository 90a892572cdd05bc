"""Filling a network from stored tensors, one at a time."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headway.checkpoint.checksums import tensor_readers
from headway.checkpoint.families.family import Family
from headway.checkpoint.source import Source
from headway.config import Config
from headway.errors import ModelError
from headway.kernels.products import placeholder
from headway.nn import Transformer

type Readers = dict[str, Callable[[], Tensor]]  # by stored name; each is called once at most

# Is given each weight without a copy, perhaps in bf16. It may put an fp32 placeholder there.
type Filled = Callable[[Transformer, Tensor], None]

WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_LEGACY = {"gamma": "weight", "beta": "bias"}


def weight_files(names: Collection[str]) -> list[str]:
    """The preferred file of weights, or the preferred index and the shards named like it."""
    first = next((name for name in WEIGHT_FILES if name in names), WEIGHT_FILES[0])
    if not first.endswith(".json"):
        return [first]
    stem, extension = first.split(".")[:2]
    shard = re.compile(rf"{stem}-\d+-of-\d+\.{extension}")
    return [first, *sorted(filter(shard.fullmatch, names))]


@contextmanager
def stored_tensors(source: Source, mapped: bool = False) -> Iterator[Readers]:
    """Mapped tensors take no time to read, but their pages count as memory while any is in use."""
    names = weight_files(source.names)[:1]
    if names[0].endswith(".json"):
        names = sorted(set(source.json(names[0])["weight_map"].values()))
    readers: Readers = {}
    with ExitStack() as stack:
        for name in names:
            path = source.path(name)
            if name.endswith(".safetensors"):
                file = stack.enter_context(
                    safe_open(path, "pt", backend="mmap" if mapped else "pread")
                )
                readers |= tensor_readers(file)
            else:
                tensors = _unpickle(path)
                readers |= {key: partial(tensors.pop, key) for key in tensors}
        yield readers


def _unpickle(path: Path) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is damaged, or in the format from before PyTorch 1.6, which cannot be read "
            "safely. If you trust it, copy its folder, and in the copy open it with "
            "torch.load(weights_only=False) and save it again with torch.save"
        )
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        raise ModelError(f"{path.name} is damaged, or holds more than tensors") from None


class _NoDraws(TorchFunctionMode):
    """Leaves new weights unwritten, which costs no time, memory or random numbers.

    The meta device would do too, but its operators import the compiler, which takes seconds.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        made = (torch.empty if func is torch.randn else func)(*args, **kwargs or {})
        return placeholder(made) if func is torch.empty and made.dim() > 1 else made


def blank_network(config: Config) -> Transformer:
    with torch.device("cpu"), _NoDraws():
        return Transformer(config).float()


@torch.no_grad()
def fill(
    network: Transformer,
    family: Family,
    readers: Readers,
    optional: Collection[str],  # our weights that start afresh if they are not stored
    fresh: Collection[str],  # and those that do in any case
    filled: Filled | None = None,
) -> None:
    """Every stored tensor must be used or known to be spare, and every one of ours found."""

    def plain(name: str) -> str:
        module, _, leaf = name.removeprefix(family.prefix).rpartition(".")
        return f"{module}.{_LEGACY.get(leaf, leaf)}"

    unused = {plain(name): name for name in readers}
    if len(unused) < len(readers):
        raise ModelError("its weights hold the same tensor under two names")
    for alias, usual in family.aliases.items():
        if (name := unused.pop(alias, None)) and unused.setdefault(usual, name) != name:
            kept = readers[unused[usual]]()
            if not torch.equal(readers[name](), kept):
                raise ModelError("its config.json ties weights that differ")
            readers[unused[usual]] = partial(torch.as_tensor, kept)
    aliases: dict[Tensor, list[str]] = defaultdict(list)  # a tied weight has several
    for name, parameter in network.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    if network.config.tie_embeddings and network.config.head != "vocabulary":
        aliases[network.stacks[0].embedding.weight].append("head.weight")  # it may be stored so

    def take(ours: str, weight: Tensor) -> Tensor:
        parts = []
        for theirs, like in family.export(ours, weight, network.config).items():
            parts.append(part := readers[unused.pop(plain(theirs))]())
            if part.shape != like.shape:
                raise ModelError(f"{theirs} is not the size config.json says")
            if part.dtype not in _FLOATS:
                raise ModelError(f"{theirs} is quantized, as {part.dtype}, which is unsupported")
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return family.convert(ours, whole, network.config)

    def lacking(ours: str) -> list[str]:
        stored = family.stored_names(ours, network.config)
        return [theirs for theirs in stored if plain(theirs) not in unused]

    for weight, names in aliases.items():
        found = [name for name in names if name not in fresh and not lacking(name)]
        if found:
            stored = take(found[0], weight)
            as_is = filled and stored.dtype == torch.bfloat16  # widening takes fresh memory
            dtype, layout = stored.dtype if as_is else torch.float32, torch.contiguous_format
            weight.data = stored.to(dtype, copy=not filled, memory_format=layout).contiguous()
            others = (name for name in found[1:] if not lacking(name))
            if any(not torch.equal(take(name, weight).float(), weight.float()) for name in others):
                raise ModelError("its config.json ties weights that differ")
        elif names[0] in optional or names[0] in fresh:
            weight.data = torch.empty_like(weight, memory_format=torch.contiguous_format)
            _initialize(names[0], weight)
        else:
            raise ModelError(f"its weights lack {lacking(names[0])[0]}, at odds with config.json")
        if filled:
            filled(network, weight)
            weight.data = weight.data.float()
    if extra := [name for key, name in unused.items() if not re.match(family.spare, key)]:
        raise ModelError(f"its weights have {min(extra)}, at odds with config.json")


def _initialize(name: str, weight: Tensor) -> None:
    """As `transformers` starts a head."""
    if weight.dim() > 1:
        weight.normal_(std=0.02)
    else:
        weight.fill_(0 if name.endswith("bias") else 1)
