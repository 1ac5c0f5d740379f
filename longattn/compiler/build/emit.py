"""Shows what a kernel becomes on its way to machine code."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from longattn._spec.targets import CUDA
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.workers import Job

#: The suffix of a file of each form.
FORMS = {"tir": "tir.py", "llvm": "ll", "asm": "s", "cuda": "cu", "ptx": "ptx"}
CUDA_FORMS = ("cuda", "ptx")


def texts(jobs: Sequence[Job], form: str, cache: Cache) -> Iterator[tuple[str, str]]:
    """Yield a file name and the text for each job that has this form."""
    if form in (*CUDA_FORMS, "llvm"):
        jobs = [job for job in jobs if (job.target.name == CUDA) == (form in CUDA_FORMS)]
    if not jobs:
        raise BuildError(f"None of these kernels and targets has the form {form}. Check --target.")
    for job in jobs:
        with job.explained(), contextlib.redirect_stdout(sys.stderr):
            text = _for_cuda(job, form, cache) if job.target.name == CUDA else _for_cpu(job, form)
        yield f"{job.kernel.name}.{job.target.name}.{FORMS[form]}", text


def _for_cpu(job: Job, form: str) -> str:
    from longattn.compiler.build.cpu import lower
    from longattn.compiler.build.targets import Cpu

    kernel, spec = job.kernel, Cpu.named(job.target.name).spec_for(job.kernel)
    function = job.generator()(kernel.name, spec, **kernel.options, **kernel.tile)
    if form == "tir":
        return function.script()
    return lower.llvm_module(function, spec).inspect_source(FORMS[form])


def _for_cuda(job: Job, form: str, cache: Cache) -> str:
    from longattn.compiler.build.cuda import audit, target

    kernel = job.kernel
    if form == "tir":
        return job.generator()(kernel.name, **kernel.options, **kernel.tile).script()
    if form == "cuda":
        return target.source(kernel, job.generator())
    assert isinstance(job.target, target.Cuda)
    code = job.target.compile(kernel, job.generator(), cache.folder)
    text = audit.dump("-ptx" if form == "ptx" else "-sass", code, job.target.setup.toolkit)
    return text[text.index(".version") :] if form == "ptx" else text
