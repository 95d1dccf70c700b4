"""A stand-in for CUDA that computes on the CPU, and is as strict as CUDA about where things are.

A tensor is on it if its storage is marked. It raises where devices are mixed and, on request,
where the host would wait, as it does for any copy but one from pinned memory.
It cannot show what real kernels compute or how fast.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda", 63)  # no real GPU shares its place in the tasks' caches
CPU = torch.device("cpu")

_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "is_same_size"}
_READING_ONLY_THE_FIRST = {"expand_as", "view_as", "reshape_as", "backward"}
_NO_HOST_SCALARS = {"cat", "stack"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_INSIDE = {
    torch.ops.aten._linalg_check_errors.default,
    torch.ops.aten.linalg_matrix_exp.default,  # it picks its polynomial by the matrix's norm
}
_Generator, _autocast = torch.Generator, torch.autocast
_group_by_device = torch._C._group_tensors_by_device_and_dtype


class SimulatedGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._waiting_is_an_error = self._computing_on_device = self.computing_on_host = False

    @contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(torch, "Generator", _GeneratorAnywhere)
            patch.setattr(torch, "autocast", _AutocastAnywhere)
            patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", _grouped)
            patch.setattr("factorlens.training.train.pick_device", torch.device)
            patch.setattr("factorlens.training.train.has_native_bf16", lambda device: False)
            patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))
            for name in ("memory_reserved", "memory_allocated"):
                patch.setattr(torch.cuda, name, lambda device: 0)
            yield self

    @contextmanager
    def never_waiting(self):
        self._waiting_is_an_error = True
        try:
            with _Reads(self):
                yield
        finally:
            self._waiting_is_an_error = False

    def wait(self, cause):
        if self._waiting_is_an_error:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return _pinned(args[0])
        if name == "grad":
            gradients = function(*args, **kwargs)
            return tuple(map(_placed_like, gradients, tensors_in(args[1])))
        there = self._place_of_result(name, args, kwargs)
        if kwargs.get("device") is not None and _is_gpu(kwargs["device"]):
            kwargs["device"] = CPU
        self._computing_on_device, self.computing_on_host = there, not there
        try:
            result = function(*args, **kwargs)
        finally:
            self._computing_on_device = self.computing_on_host = False
        if name in _FROM_HOST_DATA and _is_there(result) != there:
            result = result.clone()  # it may share the memory of its source
        if name == "lstm" and there and torch.backends.cudnn.enabled and not args[6]:
            _refuse_backward(result)
        for tensor in tensors_in(result) if there else ():
            _mark(tensor, True)
        return result

    def _place_of_result(self, name, args, kwargs):
        """Whether the result is on the device. It raises for what CUDA would refuse."""
        if name in ("__getitem__", "__setitem__"):
            return self._check_indexing(*args)
        tensors = list(tensors_in(args[0] if name in _READING_ONLY_THE_FIRST else (args, kwargs)))
        there = any(map(_is_there, tensors))
        if name == "copy_":
            if _is_there(args[0]) != _is_there(args[1]):
                self.wait("a copy between host and device")
            return _is_there(args[0])
        if there and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        if there and name == "tolist":
            self.wait(name)
        is_in_place = name.endswith("_") and not name.endswith("__")
        for tensor in tensors if there else ():
            is_scalar = tensor.ndim == 0 and name not in _NO_HOST_SCALARS
            if not _is_there(tensor) and (not is_scalar or (is_in_place and tensor is args[0])):
                raise _mixed(name)
        wanted = there if kwargs.get("device") is None else _is_gpu(kwargs["device"])
        if name in _FROM_HOST_DATA and wanted != _is_there(args[name == "new_tensor"]):
            self.wait("a copy between host and device")
        if (generator := kwargs.get("generator")) and _is_gpu(generator.device) != wanted:
            raise _mixed(f"{name}'s generator")
        return wanted

    def _check_indexing(self, tensor, index, *value):
        there, parts = _is_there(tensor), index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if hasattr(part, "__len__") and getattr(part, "ndim", 1)]
        if not there and any(map(_is_there, arrays)):
            raise _mixed("indexing")
        if there and not all(map(_is_there, arrays)):
            self.wait("an index from the host")
        if value and _is_there(value[0]) != there:
            is_array = isinstance(value[0], Tensor) and value[0].ndim
            if is_array and arrays:
                raise _mixed("an indexed assignment")
            if is_array or arrays or not there:
                self.wait("a copy between host and device")
        return there

    def _move(self, name, tensor, *args, **kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = (name,), {}
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = _is_there(tensor) if device is None else _is_gpu(device)
        if args and isinstance(args[0], Tensor):
            there = _is_there(args[0])
        if there != _is_there(tensor):
            if not (non_blocking and vars(tensor.untyped_storage()).get("is_pinned", False)):
                self.wait("a copy between host and device")
            copy = True
        layout = layout or torch.preserve_format
        return _mark(tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout), there)


class _Reads(TorchDispatchMode):
    """Sees inside composite functions and the backward pass, where Python does not."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self._gpu._computing_on_device and needs_values(operator, args):
            self._gpu.wait(str(operator))
        with torch._C.DisableTorchFunction():
            return operator(*args, **(kwargs or {}))


def needs_values(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator in _READING_INSIDE or not _DATA_DEPENDENT.isdisjoint(operator.tags)


class _GeneratorAnywhere(_Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator._place = DEVICE if _is_gpu(device) else CPU
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self._place


class _AutocastAnywhere(_autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


def _grouped(lists, *args):
    place = DEVICE if _is_there(lists[0][0]) else CPU
    return {(place, dtype): group for (_, dtype), group in _group_by_device(lists, *args).items()}


def _attribute(getter, tensor):
    value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
    if name == "grad":
        return _placed_like(value, tensor)
    if name in ("device", "is_cpu") and _is_there(tensor):
        return DEVICE if name == "device" else False
    return value


def tensors_in(values):
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list | dict):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(value)


def _is_gpu(device):
    return torch.device(device).type == "cuda"


def _is_there(value):
    return isinstance(value, Tensor) and vars(value.untyped_storage()).get("is_there", False)


def is_on_host(tensor):
    """As the source of a copy that does not wait. Any other use of the host's is refused anyway."""
    return tensor.ndim > 0 and vars(tensor.untyped_storage()).get("is_pinned", False)


def _mark(tensor, there):
    tensor.untyped_storage().is_there = there
    return tensor


def _pinned(tensor):
    if _is_there(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.untyped_storage().is_pinned = True
    return pinned


def _refuse_backward(outputs):
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    for output in outputs:
        if output.requires_grad:
            output.register_hook(refuse)


def _placed_like(gradient, tensor):
    return gradient if gradient is None else _mark(gradient, _is_there(tensor))


def _mixed(where):
    return RuntimeError(f"Expected all tensors to be on the same device, in {where}")
