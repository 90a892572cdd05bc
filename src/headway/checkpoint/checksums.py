"""Files of tensors that carry their checksums, since damaged weights still give answers."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

_PREFIX = "xxh3:"


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    metadata |= {_PREFIX + name: _checksum(tensor) for name, tensor in tensors.items()}
    save_file(tensors, path, metadata)
    with path.open("r+b") as file:  # metadata gets a random order, and equal weights should match
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
        header["__metadata__"] = metadata
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        file.seek(8)
        file.write(text.encode().ljust(size))


def tensor_readers(file: Any) -> dict[str, Callable[[], Tensor]]:
    """For a file from `safe_open`. Those of other programs have no checksums."""
    metadata = file.metadata() or {}

    def read(name: str) -> Tensor:
        tensor: Tensor = file.get_tensor(name)
        if (written := metadata.get(_PREFIX + name)) and written != _checksum(tensor):
            raise ValueError(f"{name} has changed since it was saved")
        return tensor

    return {name: partial(read, name) for name in file.offset_keys()}


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_64).hexdigest()


def _checksum(tensor: Tensor) -> str:
    return xxh3_64_hexdigest(tensor.detach().flatten().view(torch.uint8).numpy().data)
