"""A stand-in for CUDA graphs on the CPU: it records torch's operations, and replays only those.

As in a real graph, no Python runs in a replay, results are not valid before one, and reading a
value on the host is an error.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.overloadpacket.__name__ in ("_local_scalar_dense", "item", "is_nonzero"):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = operation(*arguments, **(options or {}))
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def made(self, arguments, result):
        """The tensors of a result that have memory of their own."""
        given = {
            t.untyped_storage().data_ptr() for t in tree_leaves(arguments) if torch.is_tensor(t)
        }
        return [
            (place, tensor)
            for place, tensor in enumerate(tree_leaves(result))
            if torch.is_tensor(tensor) and tensor.untyped_storage().data_ptr() not in given
        ]

    def replay(self):
        for operation, arguments, options, result in self.calls:
            again = tree_leaves(operation(*arguments, **options))
            for place, tensor in self.made((arguments, options), result):
                tensor.copy_(again[place])


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    for _, arguments, options, result in graph.calls:
        for _, tensor in graph.made((arguments, options), result):
            tensor.zero_()


def stand_in_graphs(monkeypatch):
    for name, replacement in {
        "CUDAGraph": Graph,
        "graph": capturing,
        "Stream": lambda device: None,
        "stream": nullcontext,
        "graph_pool_handle": lambda: (0, 1),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
