"""A torch device that computes on the CPU, but refuses to mix its tensors with the CPU's, as CUDA does.

It finds tensors that are left on the wrong device. It says nothing about a GPU's kernels, rounding, memory or speed.
A process can register only one such device and cannot remove it, so call `install` in a process of its own.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "pretend"
aten = torch.ops.aten
FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start)
COPIES = (aten.copy_, aten._to_copy, aten.to)
TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=f"{NAME}:0"
            )
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run_on_cpu(operation, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values_on_cpu = other.values_on_cpu

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.values_on_cpu.tolist()


def run_on_cpu(operation, *args, **kwargs):
    checked = (args[:1], args[2:]) if operation.overloadpacket in TAKE_CPU_INDICES else (args, kwargs)
    tensors = [leaf for leaf in tree_leaves(checked) if isinstance(leaf, torch.Tensor)]
    if operation.overloadpacket not in COPIES and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")

    originals = {}

    def unwrap(value):
        if isinstance(value, torch.Tensor):
            values = getattr(value, "values_on_cpu", value)
            originals[id(values)] = value
            return values
        return torch.device("cpu") if isinstance(value, torch.device) else value

    cpu_args, cpu_kwargs = tree_map(unwrap, (args, kwargs))
    result = operation(*cpu_args, **cpu_kwargs)
    if kwargs.get("device") == torch.device("cpu"):
        return result
    return tree_map_only(
        torch.Tensor, lambda values: originals[id(values)] if id(values) in originals else DeviceTensor(values), result
    )


def install():
    """Register the device, and return it."""
    _setup_privateuseone_for_python_backend(NAME)
    for factory in FACTORIES:
        torch.library.register_kernel(factory, NAME, functools.partial(run_on_cpu, factory))

    def copy_from(source, target, non_blocking=False):
        return run_on_cpu(aten.copy_.default, target, source)

    torch.library.register_kernel(aten._copy_from.default, NAME, copy_from)
    return torch.device(NAME, 0)
