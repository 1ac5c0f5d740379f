"""PTX, and the launches of its kernels."""

import ctypes
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from longattn._spec.generations import GENERATIONS
from longattn.compiler.simulator import assembler, engine, instructions, ptx
from longattn.compiler.simulator.errors import Fault
from longattn.compiler.simulator.memory import Memory, View

#: Orders of blocks and warps. Any larger number is another shuffle.
ASCENDING, DESCENDING, SHUFFLED = SCHEDULES = (0, 1, 2)
#: A block that runs more instructions than this, which takes some 20 s, is taken not to end.
INSTRUCTION_LIMIT = 10**9

_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
#: A block's shared memory on sm_86 and sm_120, which have the least.
_SHARED_BYTES = 99 * 1024


@dataclass(frozen=True)
class Launch:
    """What one launch did. An instruction is one of PTX, counted once for a warp."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    instructions: int
    products: int  # On tensor cores, in units of one `mma` with 16 by 8 sums.
    bytes_read: int  # From global memory, as warps ask for them: no cache is modelled.
    bytes_written: int
    shared_passes: int  # These two are counted only on request.
    bank_conflicts: int  # The passes beyond the least that the accesses could take.
    device: int = 0
    stream: int = 0

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def __str__(self) -> str:
        parts = [
            f"{self.blocks:,} blocks of {math.prod(self.block)} threads",
            f"{self.instructions:,} instructions",
            f"{self.bytes_read:,} bytes read",
            f"{self.bytes_written:,} written",
        ]
        if self.products:
            parts[1] += f" ({self.instructions / self.products:.1f} per tensor-core product)"
        if self.shared_passes:
            parts.append(f"{self.bank_conflicts:,} bank conflicts in {self.shared_passes:,} passes")
        return f"{self.kernel}: {', '.join(parts)}"


class Module:
    """Some PTX, which may be several units one after another."""

    def __init__(self, text: str) -> None:
        self.units = ptx.units(text)
        words = {word for unit in set(self.units.values()) for word in ptx.words(unit)}
        known = {word for word in words if instructions.describe(word)}
        self.engine = engine.engine_for(known.union(assembler.OWN_OPCODES))
        self._programs: dict[str, assembler.Program] = {}

    def program(self, kernel: str) -> assembler.Program:
        if kernel not in self._programs:
            unit = ptx.parse(self.units[kernel])
            self._programs[kernel] = assembler.assemble(unit, kernel, self.engine.forms)
        return self._programs[kernel]


@dataclass
class Call:
    """Launches of a module's kernels on some tensors, which are named by their positions."""

    module: Module
    tensors: Mapping[int, View]
    schedule: int = ASCENDING
    count: bool = False  # Whether to count bank conflicts, which is slow.
    _memory: Memory | None = field(default=None, init=False)
    _began: int = field(default=2**63, init=False)

    def launch(
        self,
        kernel: str,
        grid: Sequence[int],
        block: Sequence[int],
        parameters: Sequence[bytes],
        shared_bytes: int = 0,
    ) -> Launch:
        """Run a kernel, given the bytes of each parameter and the dynamic shared memory."""
        program = self.module.program(kernel)
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
        all_shared = shared_bytes + sum(program.shared_arrays[1::2])
        _check_sizes(program, grid, block, all_shared)
        packed = ctypes.create_string_buffer(program.parameter_bytes + 1)
        for offset, value in zip(program.parameter_offsets, parameters, strict=True):
            packed[offset : offset + len(value)] = value  # type: ignore[call-overload]
        arrays = assembler.words(
            [*program.shared_arrays, program.dynamic_shared_address, shared_bytes]
        )
        with engine.lock:
            if self._memory is None:
                self._memory = Memory(self.module.engine, self.tensors)
            listed = [*self._memory.regions, *(table.region for table in program.tables)]
            regions = (engine.Region * len(listed))(*listed)
            request = engine.LaunchRequest(
                code=program.code.buffer_info()[0],
                constants=program.constants.buffer_info()[0],
                constant_count=len(program.constants) // 2,
                shared_arrays=arrays.buffer_info()[0],
                shared_array_count=len(arrays) // 2,
                parameters=ctypes.addressof(packed),
                parameter_bytes=program.parameter_bytes,
                regions=ctypes.addressof(regions),
                region_count=len(regions),
                rows=program.rows,
                local_bytes=program.local_bytes,
                shared_cell_shift=program.shared_cell_bytes // 2,
                dynamic_shared_bytes=shared_bytes,
                grid=grid,
                block=block,
                schedule=self.schedule,
                count_conflicts=self.count,
                instruction_limit=INSTRUCTION_LIMIT,
            )
            self.module.engine.run(request)
        self._began = min(self._began, request.began)
        if request.failure:
            raise Fault(
                f"{kernel}: {request.failure.decode()}. It was thread {request.thread} of block "
                f"{tuple(request.block_index)}, under schedule {self.schedule}, at "
                f"`{' '.join(program.statements[request.statement].split())}`"
            )
        return Launch(kernel, grid, block, all_shared, *request.counts)

    def check_written(self, name: str, positions: Iterable[int]) -> None:
        """Raise unless the launches so far have written every element of some tensors."""
        memory = self._memory or Memory(self.module.engine, self.tensors)
        for position in positions:
            if len(missing := memory.unwritten(position, self._began)):
                raise Fault(
                    f"{name}: unwritten output: {len(missing):,} elements of argument {position}, "
                    f"the first at {missing[0].tolist()}."
                )


def _check_sizes(
    program: assembler.Program, grid: Sequence[int], block: Sequence[int], shared_bytes: int
) -> None:
    def refuse(rule: str, value: object) -> Fault:
        return Fault(f"{program.function.name}: a GPU refuses this launch: {rule}, got {value}.")

    for what, sizes, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            raise refuse(f"a {what}'s sizes are from 1 to {limits}", sizes)
    threads = _MAX_THREADS
    if bound := re.search(r"\.(?:max|req)ntid([\d\s,]+)", program.function.directives):
        threads = min(threads, math.prod(map(int, bound[1].split(","))))
    if math.prod(block) > threads:
        raise refuse(f"a block of this kernel has at most {threads} threads", block)
    generation = GENERATIONS.get(f"sm_{program.architecture}a")
    limit = generation.shared_bytes if generation else _SHARED_BYTES
    if shared_bytes > limit:
        raise refuse(
            f"some cards give a block {limit:,} bytes of shared memory", f"{shared_bytes:,}"
        )
