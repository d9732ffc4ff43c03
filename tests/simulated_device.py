"""A simulated accelerator that computes on the CPU, for testing device placement without a GPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_DEVICE_ATTRIBUTES = {"torch.Tensor.device.__get__": DEVICE, "torch.Tensor.is_cpu.__get__": False}
_READS_TO_HOST = {"item", "tolist", "__int__", "__float__", "__bool__", "__index__"}
_DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "unique_consecutive", "bincount", "nms", "masked_select", "multinomial"}
_COPIES_FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
_SYNCHRONIZING_FUNCTIONS = _READS_TO_HOST | _DATA_DEPENDENT_SHAPES | _COPIES_FROM_HOST
_CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}


class SimulatedDevice(TorchFunctionMode):
    """Inside this context, `DEVICE` behaves like a GPU: an operation that mixes its tensors with host tensors fails.

    Attributes:
        synchronization_count: Number of operations that would have made the host wait for a GPU.
        upload_count: Number of copies from the host to the device, which a CUDA graph cannot contain.
    """

    def __init__(self):
        super().__init__()
        self.upload_count = 0
        self.synchronization_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        inputs = _list_tensors((args, kwargs))
        runs_on_device = any(map(_is_on_device, inputs))
        if name == "__get__" and runs_on_device and resolve_name(function) in _DEVICE_ATTRIBUTES:
            return _DEVICE_ATTRIBUTES[resolve_name(function)]
        if name == "numpy" and runs_on_device:
            raise TypeError("cannot convert a tensor on the device to numpy")

        result = function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._simulate_transfer(result, name, args, kwargs)
        if runs_on_device and name not in _CROSS_DEVICE_FUNCTIONS:
            _check_same_device(name, args, inputs)
        if kwargs.get("device") is not None:
            runs_on_device = torch.device(kwargs["device"]) == DEVICE
            if name == "as_tensor" and runs_on_device != _is_on_device(result):
                result = result.clone()
        if runs_on_device:
            self.synchronization_count += name in _SYNCHRONIZING_FUNCTIONS or _is_synchronizing_index(name, args)
            if name not in _CROSS_DEVICE_FUNCTIONS:
                for output in _list_tensors(result):
                    output.untyped_storage().is_on_simulated_device = True
        return result

    def _simulate_transfer(self, result, name, args, kwargs):
        was_on_device = _is_on_device(args[0])
        is_on_device = name == "to" and was_on_device
        for target in [*args[1:], kwargs.get("device")]:
            if isinstance(target, Tensor):
                is_on_device = _is_on_device(target)
            elif isinstance(target, torch.device):
                is_on_device = target == DEVICE
        if is_on_device != was_on_device:
            result = result.clone()
            is_non_blocking = kwargs.get("non_blocking") or args[-1] is True
            self.synchronization_count += not (is_non_blocking and is_on_device)
            self.upload_count += is_on_device
        if not result.is_meta:
            result.untyped_storage().is_on_simulated_device = is_on_device
        return result


def _list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_on_device(tensor):
    """The flag is on the storage, so that views share it. Packed and meta tensors have no storage."""
    if tensor.is_mkldnn or tensor.is_meta:
        return False
    return getattr(tensor.untyped_storage(), "is_on_simulated_device", False)


def _check_same_device(name, args, inputs):
    if name in _INDEXING_FUNCTIONS and _is_on_device(args[0]):  # Indices may be on the host.
        inputs = [argument for argument in args[2:] if isinstance(argument, Tensor)]
    if any(tensor.ndim and not _is_on_device(tensor) for tensor in inputs):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")


def _is_synchronizing_index(name, args):
    """A boolean index is read by the host. A list or a host tensor is copied to the device, which blocks too."""
    if name not in _INDEXING_FUNCTIONS:
        return False
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    if any(isinstance(index, list) for index in indices):
        return True
    return any(
        index.dtype == torch.bool or bool(index.ndim) != _is_on_device(index) for index in _list_tensors(indices)
    )
