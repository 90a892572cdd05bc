"""A stand-in for a GPU, which computes on the CPU. As CUDA does, it refuses to mix its tensors with
the CPU's or to hand them to NumPy. It also counts the times that the host would wait for it.

It registers itself with torch for good, so test_devices.py runs it in a process of its own.
"""

import json
import sys
import traceback
from unittest.mock import patch

import jobs
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from headway import runtime
from headway.training import run
from headway.training.loop import Trainer

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("sim", Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # which keeps tied weights tied
DEVICE = torch.device("sim", 0)
_COPIES = aten._to_copy, aten.copy_
_INDEXED = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_SIZED_BY_VALUES = aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal
waits = []


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @torch.inference_mode(False)  # or views of weights could not be made while decoding
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = Remote(self.held.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return compute(operation, *arguments, **keywords or {})


def compute(operation, *arguments, **keywords):
    if (parts := operation.decompose(*arguments, **keywords)) is not NotImplemented:
        return parts
    kind, given = operation.overloadpacket, tree_leaves((arguments, keywords))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    local = [x for x in tensors if not isinstance(x, Remote) and x.dim()]
    is_remote = keywords.get("device", DEVICE).type == "sim"
    if kind in _INDEXED and isinstance(arguments[0], Remote):
        indices = [x for x in arguments[1] if x is not None]
        local = [x for x in local if not any(x is index for index in indices)]
        must_wait = any(x.dtype == torch.bool or not isinstance(x, Remote) for x in indices)
    elif kind in _COPIES:
        is_async = keywords.get("non_blocking") or arguments[2:] == (True,)
        must_wait, local = not is_remote or (bool(local) and not is_async), []
    else:
        must_wait = kind in _SIZED_BY_VALUES
    assert not local, f"{operation} mixes devices"
    if must_wait:
        waits.append(
            next(
                f"{x.name}: {x.line}"
                for x in traceback.extract_stack()[::-1]
                if "headway" in x.filename
            )
        )

    def held(x):
        return (
            x.held
            if isinstance(x, Remote)
            else torch.device("cpu")
            if isinstance(x, torch.device)
            else x
        )

    found = operation(*tree_map(held, arguments), **tree_map(held, keywords))
    if kind is aten.copy_:
        return arguments[0]
    found = tree_map(lambda x: Remote(x) if is_remote and isinstance(x, torch.Tensor) else x, found)
    return return_and_correct_aliasing(operation, arguments, keywords, found) if tensors else found


_LIBRARY = torch.library.Library("_", "IMPL")
_LIBRARY.fallback(compute, "PrivateUse1")


def each_job(zoo, device):
    """Trains and uses each, and gives the places where one step waited for the device."""
    step, waited, results = Trainer.step, {}, {}

    def counting(self, lr):
        waits.clear()
        result = step(self, lr)
        waited[name] = waits.copy()
        return result

    with (
        patch.object(runtime, "device_for", lambda _: device),
        patch.object(run, "device_for", lambda _: device),
        patch.object(Trainer, "step", counting),
    ):
        for name in jobs.JOBS:
            results[name] = jobs.train_and_use(name, zoo, f"{name}-sim")
    return waited, results


if __name__ == "__main__":
    print(json.dumps(each_job(sys.argv[1], DEVICE)))
