"""What the runtime knows of the CPU targets. A package of a user's kernels gets it as a literal."""

from longattn._spec.targets import CPU_TARGETS, EXTENSIONS

#: For each target, best first: the library that holds it, and the processor and features it needs.
NEEDS = {
    target.name: (base.name, target.machine, target.features)
    for base in CPU_TARGETS
    for target in (EXTENSIONS.get(base.name), base)
    if target
}
