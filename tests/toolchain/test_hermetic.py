"""A real kernel's bytes depend on nothing that happened before it in the process."""

import subprocess
import sys

from support.project import BASELINE

from longattn.compiler.build import driver, sources
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.cuda import target as cuda
from longattn.compiler.build.targets import Cpu
from longattn.compiler.build.workers import compile_all

TARGET = Cpu.named(BASELINE)


def one_from_each_module(target):
    everything = reversed(driver.plan([target]))
    return list({job.kernel.generator.partition(":")[0]: job for job in everything}.values())


def compile_here(job, folder):
    return TARGET.compile(job.kernel, sources.load_generator(job.kernel.generator), folder)


def test_a_kernel_is_the_same_alone_first_last_and_twice(tmp_path):
    jobs = one_from_each_module(TARGET)
    assert len(jobs) > 1
    ((_, alone, _),) = compile_all(jobs[-1:], Cache(tmp_path), processes=1)
    forwards = [compile_here(job, tmp_path) for job in jobs]
    backwards = [compile_here(job, tmp_path) for job in reversed(jobs)]
    assert forwards == backwards[::-1]
    assert forwards[-1] == alone


def test_a_cuda_source_is_the_same_first_last_and_twice():
    def source(job):
        return cuda.source(job.kernel, sources.load_generator(job.kernel.generator))

    jobs = one_from_each_module(cuda.Cuda.find())
    assert len(jobs) > 1
    assert [source(job) for job in jobs] == [source(job) for job in reversed(jobs)][::-1]


def test_nothing_registered_in_tvm_outlives_a_build():
    code = f"""
import pathlib, tvm, tvm.tirx.script, tvm_ffi
from tvm.tirx.compilation_pipeline import PIPELINE_MAP
from longattn.compiler.build import driver, sources
from longattn.compiler.build.targets import Cpu

def registered():
    return set(tvm_ffi.registry.list_global_func_names()), dict(PIPELINE_MAP)

before = registered()
job = driver.plan([Cpu.named({BASELINE!r})])[0]
job.target.compile(job.kernel, sources.load_generator(job.kernel.generator), pathlib.Path())
assert registered() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_process_that_asks_for_a_build_never_imports_tvm(tmp_path):
    code = f"""
import sys
from longattn.compiler.build import backend
backend.build_wheel({str(tmp_path)!r}, {{"target": {BASELINE!r}, "only": "tiled_forward_float32"}})
assert "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
