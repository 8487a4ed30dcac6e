"""A GPU whose tensors are fake, and which counts the copies that would wait for it and the bytes that it would move."""

import re
import traceback

import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_READ_A_NUMBER = aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default
_READ_A_SIZE = aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_consecutive, aten.equal
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_GATHERING = aten.index, aten.index_select, aten.gather
_SCATTERING = aten.index_put_, aten._index_put_impl_, aten.index_copy_, aten.index_add_


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes_moved(operation, arguments, result):
    """Each input is read once, and each output written once. Indexing touches only the entries that it names."""
    is_free = operation.is_view or "empty" in operation.__name__ or operation is aten._unsafe_view.default
    if is_free or not _tensors(result):
        return 0
    if operation.overloadpacket in _SCATTERING:
        return 2 * sum(tensor.nbytes for tensor in _tensors(arguments[1:]))
    is_unread = operation.overloadpacket in (*_GATHERING, aten.copy_, aten.zeros_like, aten.new_zeros)
    return sum(tensor.nbytes for tensor in _tensors([arguments[is_unread:], result]))


class FakeOnTheGpu(TorchDispatchMode):
    """CPU tensors stay real, so the code around the passes runs as it is. What comes back from the GPU is all ones."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._pinned = []
        self.blocking = []
        """The line of each operation for which the host would wait until the GPU is idle."""
        self.bytes_moved = 0

    def pin(self, tensor):
        self._pinned.append(copy := tensor.clone())
        return copy

    def _blocks(self, operation, arguments, keywords):
        kind = operation.overloadpacket
        if kind in _INDEXING:  # a mask's size must be read, and indices on the host must be copied
            return any(index.dtype == torch.bool or not index.is_cuda for index in _tensors(arguments[1]))
        if kind in (aten.to, aten._to_copy):
            devices = [given for given in tree_leaves((arguments, keywords)) if isinstance(given, torch.device)]
            source, target = arguments[0], (devices or [_tensors(arguments)[-1].device])[0]
            is_queued = keywords.get("non_blocking") and any(source is pinned for pinned in self._pinned)
            return source.device.type != target.type and not is_queued
        if kind is aten.copy_:
            return arguments[0].is_cuda != arguments[1].is_cuda
        if operation is aten.repeat_interleave.Tensor:
            return keywords.get("output_size") is None
        return operation in _READ_A_NUMBER or kind in _READ_A_SIZE

    def move(self, parameters, buffers, device):
        """FSDP assigns to `.data`, which cannot turn a real tensor into a fake one."""
        for tensor in (each for each in [*parameters, *buffers] if each.device.type != "cuda"):
            moved = FakeTensor(self._fake, torch.empty_like(tensor, device="meta"), torch.device("cuda", 0))
            moved.requires_grad, moved._is_param = tensor.requires_grad, isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, moved)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given = tree_leaves((arguments, keywords := keywords or {}))
        if any(isinstance(tensor, torch.distributed.tensor.DTensor) for tensor in given):
            return NotImplemented
        if not any(
            isinstance(tensor, FakeTensor) or (isinstance(tensor, torch.device) and tensor.type == "cuda")
            for tensor in given
        ):
            return operation(*arguments, **keywords)
        if self._blocks(operation, arguments, keywords):
            frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
            lines = [f"{frame.filename}:{frame.lineno}" for frame in frames]
            self.blocking.append(next((line for line in lines if re.search("verl_ext/|transformers/", line)), "a test"))
        if operation in _READ_A_NUMBER:
            return torch.ones((), dtype=arguments[0].dtype).item()
        if operation is aten.index.Tensor and any(
            tensor is not None and tensor.dtype == torch.bool for tensor in arguments[1]
        ):
            operation, arguments = aten.clone.default, arguments[:1]  # a mask of ones selects everything
        if operation.overloadpacket in (aten.to, aten._to_copy) and not isinstance(source := arguments[0], FakeTensor):
            # torch would copy a small one for real.
            arguments = FakeTensor(self._fake, source.to("meta"), source.device), *arguments[1:]
        with self._fake:
            result = operation(*arguments, **keywords)
        self.bytes_moved += _bytes_moved(operation, arguments, result)
        if isinstance(result, FakeTensor) and result.device.type == "cpu":
            return torch.ones(result.shape, dtype=result.dtype)
        return result
