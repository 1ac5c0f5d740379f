"""The global memory of one call: the elements of its tensors, and nothing else."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from longattn.compiler.simulator.engine import Engine, Region

_CELL_BYTES = 16  # Two stamps.


class View(NamedTuple):
    """Where a tensor's elements are. Strides count elements."""

    address: int
    item_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, tensor: Any) -> "View":
        """Describe anything in host memory that has DLPack, such as a tensor of torch or NumPy."""
        x = tensor if isinstance(tensor, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(tensor)
        if x.device.dlpack_device_type() != tvm_ffi.DLDeviceType.kDLCPU:
            raise ValueError(
                f"The simulator runs on tensors in host memory, got one on {x.device}."
            )
        return cls(x.data_ptr(), x.dtype.itemsize, tuple(x.shape), tuple(x.strides))

    def bounds(self) -> tuple[int, int]:
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        before, after = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + 1
        return self.address + before * self.item_bytes, self.address + after * self.item_bytes

    def is_dense(self) -> bool:
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride and size > 1:
                if stride != expected:
                    return False
                expected *= size
        return True

    def select(self, cells: np.ndarray, region: Region) -> np.ndarray:
        """Of an array with an entry for each cell of a region, return this tensor's entries."""
        step, parts = cells.strides[0], self.item_bytes >> region.cell_shift
        shape = [
            size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        strides = [stride * parts * step for stride in self.strides]
        first = cells[(self.address - region.begin) >> region.cell_shift :]
        return np.lib.stride_tricks.as_strided(first, [*shape, parts], [*strides, step])


class Memory:
    """Tensors that overlap share a region, so that a race between two of them shows."""

    def __init__(self, engine: Engine, views: Mapping[int, View]) -> None:
        """`views` has each tensor by its position among the arguments."""
        self._views = {key: view for key, view in views.items() if math.prod(view.shape)}
        groups: list[tuple[Region, list[int]]] = []
        for key, view in sorted(self._views.items(), key=lambda item: item[1].bounds()):
            begin, end = view.bounds()
            shift = view.item_bytes.bit_length() - 1
            if not groups or begin >= groups[-1][0].begin + groups[-1][0].bytes:
                groups.append((Region(begin, cell_shift=shift, argument=key), []))
            region, keys = groups[-1]
            region.bytes = max(region.bytes, end - region.begin)
            region.cell_shift = min(region.cell_shift, shift)
            keys.append(key)
        counts = [region.bytes >> region.cell_shift for region, _ in groups]
        free = np.frombuffer(engine.stamps(sum(counts) * _CELL_BYTES), np.uint64).reshape(-1, 2)
        self._writes: dict[int, tuple[np.ndarray, Region]] = {}
        self._maps: list[np.ndarray] = []
        for (region, keys), count in zip(groups, counts, strict=True):
            cells, free = free[:count], free[count:]
            region.cells = cells.ctypes.data
            self._writes |= dict.fromkeys(keys, (cells[:, 0], region))
            if not all(self._views[key].is_dense() for key in keys):
                self._maps.append(exists := np.zeros(count, np.uint8))
                for key in keys:
                    self._views[key].select(exists, region)[...] = 1
                region.exists = exists.ctypes.data
        self.regions = [region for region, _ in groups]

    def unwritten(self, position: int, since: int) -> np.ndarray:
        """Return the indices of a tensor's elements that nothing has written since a time."""
        if position not in self._views:
            return np.empty((0, 0), int)
        return np.argwhere((self._views[position].select(*self._writes[position]) < since).any(-1))


class Table:
    """A variable that PTX declares in global or constant memory."""

    def __init__(self, size: int, first_bytes: bytes) -> None:
        self._bytes = np.frombuffer(bytearray(first_bytes.ljust(max(size, 16), b"\0")), np.uint8)
        self._cells = np.zeros(size * _CELL_BYTES, np.uint8)
        self.region = Region(self._bytes.ctypes.data, size, self._cells.ctypes.data, argument=-1)


def tensor_map(tensor: Any, box: Sequence[int], swizzle_bytes: int = 0) -> bytes:
    """Return the 128 bytes that stand for a `CUtensorMap` of a tensor and a box of its rank."""
    view = View.of(tensor)

    def axes(values: Sequence[int]) -> list[int]:
        return [*reversed(values), *[0] * (5 - len(values))]

    strides = axes([stride * view.item_bytes for stride in view.strides])
    sizes = *axes(view.shape), *axes(box), view.item_bytes, swizzle_bytes
    return struct.pack("6Q12I32x", view.address, *strides, *sizes)
