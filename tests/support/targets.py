"""The instruction sets that tests can run natively."""

import torch

from longattn._spec.targets import CPU_TARGETS
from longattn.runtime import _targets


def runnable_targets():
    machine = _targets.this_machine(torch.backends.cpu.get_cpu_capability())
    return [target.name for target in CPU_TARGETS if _targets.choose(machine, [target.name]).target]
