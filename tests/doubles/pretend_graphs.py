"""A stand-in for CUDA graphs on a CPU. As in a real graph, a replay runs no Python of the recorded function."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PretendRecorder(TorchDispatchMode):
    """Notes each operation with its tensors, and replays it into the same tensors."""

    replays = 0

    def record(self, function):
        self._operations = operations = []
        with self:
            output = function()

        @torch.no_grad()
        def replay():
            self.replays += 1
            for operation, arguments, options, recorded in operations:
                for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
            return output

        return replay

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        self._operations.append((operation, arguments, options or {}, result))
        return result
