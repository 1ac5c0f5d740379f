"""The instruction sets that tests can run natively."""

from longattn._spec.targets import CPU_TARGETS, EXTENSIONS
from longattn.runtime import _targets


def runnable_targets(extensions=False):
    machine = _targets.this_machine()
    built = [target.name for target in CPU_TARGETS]
    names = [*(target.name for target in EXTENSIONS.values() if extensions), *built]
    return [name for name in names if _targets.choose(machine, built, name).target]
