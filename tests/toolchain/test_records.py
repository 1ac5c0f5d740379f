"""Tuning records and a user's kernel file, as the build reads them."""

import argparse
import hashlib
import json
import platform
from pathlib import Path

import pytest

from longattn._spec.manifest import MANIFEST_FILE, Manifest
from longattn._spec.records import TuningRecord
from longattn._spec.targets import CPU_TARGETS
from longattn.compiler.build import options, records
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.errors import BuildError
from longattn.compiler.kernels import cpu_catalogue, cuda_catalogue

EXAMPLE = Path(__file__).parents[2] / "examples" / "pattern_conv.py"
TARGET = [target.name for target in CPU_TARGETS if target.machine == platform.machine()][-1]


def parse(*flags):
    parser = argparse.ArgumentParser()
    options.add_arguments(parser)
    return parser.parse_args(flags)


def example(*flags):
    return parse(f"--target={TARGET}", f"--kernel={EXAMPLE}", "--only=pattern_conv", *flags)


def write_record(path, target=TARGET, kernel="pattern_conv", **tile):
    path.parent.mkdir(exist_ok=True)
    path.write_text(TuningRecord(target, {kernel: tile}).to_json())
    return f"--tuning={path}"


def test_the_committed_records_fit_the_catalogues():
    jobs, used = options.planned(parse(*(f"--target={target.name}" for target in CPU_TARGETS)))
    assert len(used) == len(list(records.COMMITTED.glob("*.json")))
    for job in jobs:
        assert set(job.kernel.space) <= set(job.kernel.tile), job


def test_a_search_can_keep_each_default_while_it_varies_the_others():
    on_cpus = [kernel for target in CPU_TARGETS for kernel in cpu_catalogue.kernels(target)]
    for kernel in on_cpus + cuda_catalogue.kernels():
        for name, values in kernel.space.items():
            assert kernel.tile[name] in values, (kernel.name, name)


def test_a_record_changes_the_library_and_the_manifest_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "COMMITTED", tmp_path / "tuning")
    path = tmp_path / "mine.json"
    plain, tuned = (
        Manifest.from_json(options.build_kernels(chosen, Cache.default())[MANIFEST_FILE].decode())
        for chosen in (example(), example(write_record(path, rows=4)))
    )
    assert plain.tuning == {}
    assert tuned.tuning == {"mine.json": hashlib.sha256(path.read_bytes()).hexdigest()}
    assert tuned.libraries[0].kernels == {"pattern_conv": {"rows": 4, "vectors": 1}}
    assert tuned.libraries[0].sha256 != plain.libraries[0].sha256


def test_committed_records_apply_unasked_and_an_added_one_overrides_them(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "COMMITTED", tmp_path / "tuning")
    write_record(records.COMMITTED / "a.json", rows=8, vectors=2)
    write_record(records.COMMITTED / "elsewhere.json", target="cuda", rows=1)
    [committed], used = options.planned(example())
    assert committed.kernel.tile == {"rows": 8, "vectors": 2} and list(used) == ["tuning/a.json"]
    [added], used = options.planned(example(write_record(tmp_path / "a.json", rows=1)))
    assert added.kernel.tile == {"rows": 1, "vectors": 1}
    assert list(used) == ["tuning/a.json", "a.json"] and added.key() != committed.key()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format is 2"),
        ({"tiles": [1]}, "not a usable tuning record"),
        ({"target": "vax"}, "unknown target 'vax'"),
        ({"target": "cuda"}, "Add --target cuda"),
        ({"tiles": {"gone": {}}}, "tunes gone"),
        ({"tiles": {"pattern_conv": {"depth": 1}}}, "sets 'depth'"),
        ({"tiles": {"pattern_conv": {"rows": 0}}}, r"rows to 0, .* allows \[1, 2, 4, 8\]"),
        ({"tiles": {"pattern_conv": {"rows": 2.0}}}, "rows to 2.0"),
    ],
)
def test_a_record_that_does_not_fit_stops_the_build(tmp_path, change, message):
    path = tmp_path / "record.json"
    path.write_text(json.dumps({"format": 1, "target": TARGET, "tiles": {}} | change))
    with pytest.raises(BuildError, match=message):
        options.planned(example(f"--tuning={path}"))


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("my-kernel.py", "", "like my_kernel.py"),
        ("mine.py", "", "must define the function generate"),
        ("mine.py", "\n1 / 0", "line 2: ZeroDivisionError"),
        ("mine.py", "TILE = {'rows': 1.5}", "TILE must"),
        ("mine.py", "SPACE = {'rows': [1]}", "SPACE must"),
    ],
)
def test_a_broken_kernel_file_is_explained(tmp_path, name, source, message):
    (tmp_path / name).write_text(source)
    with pytest.raises(BuildError, match=message):
        options.planned(parse(f"--kernel={tmp_path / name}"))


def test_a_kernel_file_serves_the_targets_that_it_has_a_generator_for(tmp_path):
    (tmp_path / "gpu_only.py").write_text("def generate_cuda(name): ...")
    files = f"--kernel={tmp_path / 'gpu_only.py'}", "--only=gpu_only", "--cuda"
    jobs, _ = options.planned(example(*files))
    assert [(str(job), job.kernel.generator.split(":")[-1]) for job in jobs] == [
        (f"{TARGET} pattern_conv", "generate"),
        ("cuda gpu_only", "generate_cuda"),
    ]


def test_a_kernel_of_ones_own_is_audited(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tvm.tirx.script import builder as T\n"
        "from longattn.compiler.cpu.program import Function\n"
        "def generate(name, target):\n"
        "    with Function(name) as function:\n"
        "        out = function.tensor('out', 'int32', (1,))\n"
        "        out[0] = T.call_extern('int32', 'not_in_libc')\n"
        "    return function.result\n"
    )
    chosen = parse(f"--target={TARGET}", f"--kernel={tmp_path / 'mine.py'}", "--only=mine")
    with pytest.raises(BuildError, match="not_in_libc"):
        options.build_kernels(chosen, Cache.default())
