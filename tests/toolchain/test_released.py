"""Kernel files and tuning records that were written for longattn 0.1.0 still build."""

import argparse
import json
from pathlib import Path

import pytest
from released import interface

from longattn._spec.kernel import Kernel
from longattn._spec.manifest import MANIFEST_FILE, Manifest
from longattn._spec.records import TuningRecord
from longattn.compiler.build import options, sources
from longattn.compiler.build.cache import Cache, sha256
from longattn.compiler.build.cuda import target as cuda

DATA = Path(__file__).parents[1] / "released" / "data"
SPACES = json.loads((DATA / "spaces.json").read_text())
LANGUAGE = json.loads((DATA / "language.json").read_text())


def parse(*flags):
    parser = argparse.ArgumentParser()
    options.add_arguments(parser)
    return parser.parse_args(flags)


def planned_tiles(target, record):
    jobs, _ = options.planned(parse(f"--target={target}", f"--tuning={record}"))
    return {job.kernel.name: job.kernel.tile for job in jobs}


@pytest.mark.parametrize("path", LANGUAGE)
def test_a_name_for_writing_kernels_keeps_its_path_and_its_parameters(path):
    old, new = LANGUAGE[path], interface.language_parameters(path)
    if old is not None:
        # Up to a `*rest`, arguments go by their place, so their names are free.
        placed = max((n for n, x in enumerate(old, 1) if x[1] == "VAR_POSITIONAL"), default=0)
        assert [x[1:] for x in new[:placed]] == [x[1:] for x in old[:placed]]
        assert not interface.breaks(old[placed:], new[placed:])


def test_the_released_example_builds_unedited_beside_a_released_record():
    example, record = DATA / "pattern_conv.py", DATA / "tuning-avx2.json"
    assert sha256(example.read_bytes()).startswith("06fc0712aeb552bb")
    flags = f"--kernel={example}", "--only=pattern_conv", "--only=gather_forward_float32"
    files = options.build_kernels(
        parse("--target=avx2", f"--tuning={record}", *flags), Cache.default()
    )
    manifest = Manifest.from_json(files[MANIFEST_FILE].decode())
    built, tiles = manifest.libraries[0].kernels, json.loads(record.read_text())["tiles"]
    assert built["pattern_conv"] == {"rows": 2, "vectors": 1}
    assert tiles["gather_forward_float32"].items() <= built["gather_forward_float32"].items()
    assert manifest.tuning[record.name] == sha256(record.read_bytes())


@pytest.mark.parametrize(
    ("name", "settings"), [("row_sums", {"dtype": "bfloat16"}), ("dropped_weights", {})]
)
def test_the_cuda_kernels_that_the_released_docs_start_from_lower_unedited(name, settings):
    samples = DATA / "cuda_samples.py"
    assert sha256(samples.read_bytes()).startswith("b0a4264329a7db79")
    kernel = Kernel(name, f"{samples}:{name}", settings)
    assert "__global__" in cuda.source(kernel, sources.load_generator(kernel.generator))


@pytest.mark.parametrize("target", ["avx2", "cuda"])
def test_a_released_record_sets_every_tile_that_it_names(target):
    record = DATA / f"tuning-{target}.json"
    planned = planned_tiles(target, record)
    for name, tile in json.loads(record.read_text())["tiles"].items():
        assert tile.items() <= planned[name].items(), name


@pytest.mark.parametrize("target", SPACES)
def test_every_value_that_the_released_tuner_could_choose_is_accepted(target, tmp_path):
    spaces = SPACES[target]
    for turn in range(max(len(values) for space in spaces.values() for values in space.values())):
        tiles = {
            kernel: {name: values[turn % len(values)] for name, values in space.items()}
            for kernel, space in spaces.items()
        }
        (tmp_path / "record.json").write_text(TuningRecord(target, tiles).to_json())
        planned = planned_tiles(target, tmp_path / "record.json")
        for kernel, tile in tiles.items():
            assert tile.items() <= planned[kernel].items(), kernel
