"""`check` passes kernels of every kind, and finds each fault that is planted. So does `tune`."""

import json
import re

import pytest
import torch
from support.project import BASELINE, CHECKOUT
from support.targets import runnable_targets

BEST = runnable_targets()[0]
CHECK = ("-m", "longattn", "check")


def verdicts(child):
    """Return what was said of each kernel and target."""
    assert child.returncode in (0, 1) and "Traceback" not in child.stderr, child.stderr
    found = dict(re.findall(r"^(\w+, [\w, ]+): (.*)$", child.stdout, re.MULTILINE))
    assert child.returncode == any(each.startswith("FAILED") for each in found.values()), (
        child.stderr
    )
    return found


def agreeing(child):
    found = verdicts(child)
    assert all(re.fullmatch(r"\d+ calls agree", each) for each in found.values()), child.stdout
    return len(found)


def test_default_schedules_are_right_on_the_cpu_and_in_the_simulator(python, outside):
    assert agreeing(python(outside, *CHECK, "variety.py", f"--target={BEST}", "--cuda")) == 2 * 21


def test_half_precision_is_right_with_no_instruction_for_it(python, outside):
    flags = f"--target={BASELINE}", "--only=product_*16"
    assert agreeing(python(outside, *CHECK, "variety.py", *flags)) == 2


def test_schedules_of_ones_own_are_right(python, outside):
    assert agreeing(python(outside, *CHECK, "scheduled.py", f"--target={BEST}", "--cuda")) == 2 * 4


@pytest.mark.parametrize("file", ["banded.py", "graph.py"])
def test_the_example_project_passes(python, outside, file):
    assert agreeing(python(outside, *CHECK, file, f"--target={BEST}")) == 3


def test_each_fault_is_a_message_that_names_the_kernel(python, outside):
    child = python(outside, *CHECK, "faulty.py", f"--target={BEST}", "--cuda", check=False)
    found = verdicts(child)
    for target in (BEST, "cuda, simulated"):
        assert found[f"sound, {target}"].endswith("calls agree")
        assert re.search(r"n=131 .*result 0 at \[130\] is", found[f"wrong, {target}"])
        assert re.search(r"at \[0\] is nan.*not written", found[f"short, {target}"])
    assert found[f"early, {BEST}"].endswith("early reads or writes outside x")
    assert found[f"long, {BEST}"].endswith("long reads or writes outside Y")
    assert found[f"far, {BEST}"].endswith("far reads or writes far outside its tensors")
    for name in ("early", "long", "far"):
        assert re.search(f"FAILED .*{name}_kernel", found[f"{name}, cuda, simulated"])


def test_a_file_with_a_generator_is_checked_through_its_run(python, outside):
    example = CHECKOUT / "examples" / "pattern_conv.py"
    assert agreeing(python(outside, *CHECK, example, f"--target={BASELINE}")) == 1


def test_the_page_of_docs_works_as_written(python, tmp_path):
    page = (CHECKOUT / "docs" / "own-kernels.md").read_text(encoding="utf-8")
    for source, name in re.findall(r"```python3\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source)
    assert agreeing(python(tmp_path, *CHECK, "tiled.py", f"--target={BEST}", "--cuda")) == 2
    build = "package", "--kernel=band.py", f"--target={BEST}", "--output=mykernels"
    python(tmp_path, "-m", "longattn.compiler", *build)
    python(tmp_path, "use.py")


def test_a_schedule_is_tuned_on_the_users_own_indices(python, outside):
    x, rows = torch.randn(9, 40), torch.tensor([8, 0, 3], dtype=torch.int32)
    torch.save({"x": x, "rows": rows}, outside / "inputs.pt")
    flags = "--kernel=scheduled.py", f"--target={BEST}"
    search = "--inputs=inputs.pt", "--only=picked", "--seconds=0.02", "--threads=1", "-o=tiles.json"
    child = python(outside, "-m", "longattn", "tune", *flags, *search)
    assert re.search(r"\[1/1\] width=4: .* the default's speed", child.stderr)
    record = json.loads((outside / "tiles.json").read_text())
    assert list(record["tiles"]) == ["picked"]
    assert record["measured"]["calls"] == ["picked on inputs.pt"]
