"""A stand-in for CUDA graphs that replays as they do: it runs the kernels again, and no Python.

A recording notes each of torch's operators with the very tensors and numbers that it was given,
and leaves no trace of having run them. As on CUDA, it fails if the host reads a value. It also
fails on a copy from the host, which CUDA would go on making from the same address. What a graph
made is spoilt when an earlier one of its pool is replayed, since they may share that memory.
"""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from gpu.simulated_gpu import SimulatedGPU, is_on_host, needs_values, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode

from factorlens.training import graphs


class Graphs:
    """Counts what happens, on the simulated GPU or, through `counting`, on a real one."""

    def __init__(self):
        self.n_recorded = self.n_replayed = 0
        self.alive = weakref.WeakSet()

    @contextmanager
    def counting(self, kind):
        counts = self

        class Counted(kind):
            def capture_end(self):
                super().capture_end()
                counts.n_recorded += 1
                counts.alive.add(self)

            def replay(self):
                counts.n_replayed += 1
                super().replay()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "CUDAGraph", Counted)
            yield self


@contextmanager
def simulated_graphs():
    """On the simulated GPU, which it gives together with the counts."""
    with pytest.MonkeyPatch.context() as patch, SimulatedGPU().installed() as gpu:
        patch.setattr(torch.cuda, "Stream", Stream)
        patch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
        patch.setattr(torch.cuda, "graph_pool_handle", list)
        patch.setattr(graphs, "can_record", lambda device: device.type == "cuda")
        patch.setattr(Graph, "gpu", gpu)
        with Graphs().counting(Graph) as counts:
            yield gpu, counts


class Stream:
    def __init__(self, device):
        assert device.type == "cuda"


class Graph(TorchDispatchMode):
    gpu = None

    def capture_begin(self, pool, capture_error_mode):
        assert not gc.isenabled()
        self._calls, self._made, self._overwritten = [], {}, {}
        self._pool, self._place = pool, len(pool)
        pool.append(self._made)
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, before in self._overwritten.values():
            storage.copy_(before)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if self.gpu.computing_on_host:  # which happens now, and never again
                return operator(*args, **kwargs)
            given = {t.untyped_storage()._cdata: t for t in tensors_in((args, kwargs))}
            if needs_values(operator, args) or any(map(is_on_host, given.values())):
                raise RuntimeError(f"operation not permitted when stream is capturing: {operator}")
            for tensor in _written(operator, args, kwargs):
                storage = tensor.untyped_storage()
                if storage._cdata not in self._made and storage._cdata not in self._overwritten:
                    self._overwritten[storage._cdata] = storage, storage.clone()
            inputs = _fixed((args, kwargs))
            result = operator(*args, **kwargs)
            outputs = list(tensors_in(result))
            fresh = [t.untyped_storage()._cdata not in given for t in outputs]
            for tensor in (t for t, is_fresh in zip(outputs, fresh, strict=True) if is_fresh):
                self._made[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
            is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
            if not is_view and (any(fresh) or operator._schema.is_mutable):
                self._calls.append(
                    (operator, inputs, _fixed(outputs), fresh, torch.is_grad_enabled())
                )
        return result

    def replay(self):
        for made in self._pool[self._place :]:
            _spoil(made)
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            for operator, (args, kwargs), outputs, fresh, had_grad in self._calls:
                with torch.set_grad_enabled(had_grad):  # the CPU's LSTM keeps more if so
                    results = tensors_in(operator(*args, **kwargs))
                for output, result, is_fresh in zip(outputs, results, fresh, strict=True):
                    if is_fresh:
                        output.untyped_storage().copy_(result.untyped_storage())


def _written(operator, args, kwargs):
    schema = operator._schema.arguments
    values = {**{each.name: value for each, value in zip(schema, args, strict=False)}, **kwargs}
    for each in schema:
        if each.alias_info is not None and each.alias_info.is_write:
            yield from tensors_in(values.get(each.name))


def _fixed(value):
    """Tensors as a kernel knows them, by address. Autograd does not see these aliases."""
    if isinstance(value, torch.Tensor):
        alias = torch.empty(0, dtype=value.dtype)
        return alias.set_(
            value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
        )
    if isinstance(value, dict):
        return {name: _fixed(each) for name, each in value.items()}
    return type(value)(map(_fixed, value)) if type(value) in (list, tuple) else value


def _spoil(storages):
    with torch._C.DisableTorchFunction():
        for storage in storages.values():
            storage.fill_(255)  # NaN in every floating type
