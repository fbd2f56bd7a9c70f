"""A second device without a GPU. Its tensors hold their values on the CPU, but mix with the CPU's only as CUDA's do.

Whatever asks for "cuda" gets it. It calls itself "meta", the one other device that torch accepts with no driver.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
GPU = torch.device("meta")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


_pinned = weakref.WeakValueDictionary()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta, is_cuda = False, True

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=GPU)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise RuntimeError("A tensor has outlived its pretend GPU.")

    def record_stream(self, _):
        pass

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    def __format__(self, style):
        return format(self.detach().cpu(), style)

    def __repr__(self):
        return f"OnGpu({self.held})"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)


def held(tree):
    return tree_map(lambda value: value.held if isinstance(value, OnGpu) else value, tree)


def placed(tree):
    return tree_map(lambda value: OnGpu(value) if torch.is_tensor(value) else value, tree)


class Device(TorchDispatchMode):
    """Counts the operations on the device, and the times that the host waits for it, by the function that asked.

    `bytes` holds each operation's operands and results, as if it read or wrote each once.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.waits, self.bytes = Counter(), Counter(), Counter()

    def reset(self):
        self.operations.clear()
        self.waits.clear()
        self.bytes.clear()

    def count(self, name, moved):
        self.operations[name] += 1
        tensors = [value.held for value in tree_leaves(moved) if isinstance(value, OnGpu)]
        self.bytes[name] += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    def wait(self):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith(("lpm_nerfstudio.", "gsplat.")):
            frame = frame.f_back
        self.waits[f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"] += 1

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        given = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, OnGpu)}
        if not given and kwargs.get("device") != GPU:
            return function(*args, **kwargs)
        _check_operands(function, args, tensors)
        stays = (kwargs.get("device") or GPU) == GPU
        if _waits(function, args, stays) and not (kwargs.get("non_blocking") and args[0].data_ptr() in _pinned):
            self.wait()
        result = function(*held(args), **held(kwargs) | ({"device": "cpu"} if kwargs.get("device") else {}))
        if not function.is_view and function.overloadpacket not in _ALLOCATIONS:
            written = [value for value, kind in zip(args, function._schema.arguments, strict=False) if kind.is_write]
            self.count(function.overloadpacket.__name__, (args, kwargs, written or placed(result)))
        if not stays or (function is aten.copy_.default and not isinstance(args[0], OnGpu)):
            return result
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, args[0])
        return tree_map(lambda x: (given[id(x)] if id(x) in given else OnGpu(x)) if torch.is_tensor(x) else x, result)


def _check_operands(function, args, tensors):
    packet = function.overloadpacket
    if packet in (aten._to_copy, aten.copy_) or not any(isinstance(tensor, OnGpu) for tensor in tensors):
        return
    if packet is aten._fused_adam_:
        assert all(isinstance(tensor, OnGpu) and tensor.is_contiguous() for tensor in tensors)
    operands = [args[0], *args[2:3]] if packet in _INDEXING else tensors  # indices may be the host's
    takes_numbers = packet not in (aten.cat, aten.stack)
    for tensor in operands:
        is_written = function._schema.is_mutable and tensor is args[0]
        if not isinstance(tensor, OnGpu) and (tensor.dim() or is_written or not takes_numbers):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")


def _waits(function, args, stays):
    """CUDA also waits when it copies from the host's ordinary memory."""
    packet = function.overloadpacket
    if packet is aten._to_copy:
        return isinstance(args[0], OnGpu) != stays
    if packet is aten.copy_:
        return isinstance(args[0], OnGpu) != isinstance(args[1], OnGpu)
    if packet in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not isinstance(index, OnGpu) for index in indices)
    return packet is aten._linalg_check_errors or bool(_WAITING_TAGS.intersection(function.tags))


class _Arguments(TorchFunctionMode):
    """Renames the device, and copies Python's lists to it, whose values torch would drop for "meta"."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        if function is torch.Tensor.pin_memory:
            copy = args[0].clone()
            _pinned[copy.data_ptr()] = copy
            return copy
        if function is torch.Tensor.cuda:
            return args[0].to(GPU)
        args, kwargs = [*map(_renamed, args)], {name: _renamed(value) for name, value in (kwargs or {}).items()}
        if function is torch.Tensor.new_tensor:
            function, kwargs, args = torch.tensor, {"dtype": args[0].dtype, "device": args[0].device} | kwargs, args[1:]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == GPU:
            return function(*args, **kwargs | {"device": None}).to(GPU)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnGpu):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args[1] = tuple(torch.tensor(each) if isinstance(each, list) else each for each in indices)
        return function(*args, **kwargs)


def _renamed(value):
    return GPU if isinstance(value, str | torch.device) and str(value).startswith(("cuda", "meta")) else value


@contextmanager
def pretend_gpu():
    """Threads that start inside it have the device too."""
    device, run, load = Device(), threading.Thread.run, torch.load

    def load_without_device(*args, **kwargs):
        """A file that is loaded to "meta" is only being checked."""
        with _disable_current_modes():
            return load(*args, **kwargs)

    def run_with_device(thread):
        with _Arguments(), device:
            run(thread)

    stream = SimpleNamespace(device=GPU, record_event=object, wait_event=lambda _: None)
    answers = {
        "is_available": lambda: True,
        "synchronize": device.wait,
        "mem_get_info": lambda _: (2**34, 2**34),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=2**34),
        "is_current_stream_capturing": lambda: False,
        "Stream": lambda _: stream,
        "current_stream": lambda _: stream,
        "stream": nullcontext,
        "device_of": nullcontext,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        stack.enter_context(patch("torch.accelerator.current_accelerator", return_value=None))
        stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))
        stack.enter_context(patch.object(torch, "load", load_without_device))
        stack.enter_context(patch.object(threading.Thread, "run", run_with_device))
        with _Arguments(), device:
            yield device
