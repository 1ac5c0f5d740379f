"""A damaged installation or an unsupported machine gets an exception, and never a signal."""

import json
import platform
import shutil
import sys

import pytest
import torch

import longattn
from longattn import __main__ as command_line
from longattn import runtime
from longattn._spec.signatures.products import TABLE_SCORES
from longattn.ops._backends.launch import launch
from longattn.runtime import LoadError, _loader, _targets


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the installed kernels, which the runtime is about to load for the first time."""
    copy = tmp_path / "kernels"
    shutil.copytree(_loader.kernel_folder(), copy, ignore=shutil.ignore_patterns("*cuda.so"))
    monkeypatch.setenv("LONGATTN_KERNELS", str(copy))
    runtime.kernel.cache_clear()
    yield copy
    runtime.kernel.cache_clear()


@pytest.fixture
def library(folder):
    manifest = _loader.read_manifest(folder)
    return folder / _loader.find_library(manifest, _loader.choose_cpu_target(manifest).target).file


def attend():
    """Every token sees itself alone, so the result is the values."""
    values = torch.arange(40.0).view(1, 1, 5, 8) / 40
    torch.testing.assert_close(longattn.attention(*[values] * 3, longattn.Window(0, 0)), values)


def refusal():
    with pytest.raises(LoadError) as caught:
        attend()
    return str(caught.value)


def doctor(monkeypatch, capsys, *flags):
    monkeypatch.setattr(sys, "argv", ["longattn", "doctor", *flags])
    with pytest.raises(SystemExit) as caught:
        command_line.main()
    return caught.value.code, capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_library_is_refused_until_it_is_restored(library, damage):
    intact = library.read_bytes()
    library.write_bytes(damage(intact))
    assert f"{library} is damaged or altered" in refusal()
    library.write_bytes(intact)
    attend()


def test_a_missing_file_is_named_with_the_fix(folder, library):
    for path in (library, folder / "manifest.json"):
        path.unlink()
        assert f"Cannot read {path}" in refusal()
        assert "Reinstall longattn" in refusal()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"abi": 999}, "ABI 999"),
        ({"version": "0.0.1"}, "built by longattn 0.0.1"),
        ({"format": 2}, "its format is 2"),
        ({"libraries": [{"file": "some.so"}]}, "a field is missing or unknown"),
        ({"libraries": None}, "a field is missing or unknown"),
        ({"libraries": []}, "not in this build"),
    ],
)
def test_a_manifest_from_another_version_is_refused(folder, change, expected):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert expected in refusal()


@pytest.mark.parametrize("text", [b"", b'{"abi": 1, "form', b"[1]", b"null", b"\xff\xfe"])
def test_a_damaged_manifest_is_refused(folder, text):
    (folder / "manifest.json").write_bytes(text)
    assert "manifest.json is not a usable manifest" in refusal()


@pytest.mark.parametrize(("function", "answer"), [("system", "Windows"), ("machine", "riscv64")])
def test_an_unsupported_platform_is_explained(folder, monkeypatch, function, answer):
    monkeypatch.setattr(platform, function, lambda: answer)
    assert answer in refusal()


def test_a_processor_without_avx2_gets_the_baseline_and_cannot_force_more(folder, monkeypatch):
    bare = _targets.this_machine()._replace(features=frozenset())
    monkeypatch.setattr(_targets, "this_machine", lambda: bare)
    monkeypatch.setenv("LONGATTN_CPU_TARGET", "avx2")
    assert "avx2: " in refusal()
    monkeypatch.delenv("LONGATTN_CPU_TARGET")
    attend()
    assert _loader.load(folder, None).library.target in ("sse2", "neon")


def test_an_unknown_kernel_or_device_is_named():
    with pytest.raises(LoadError, match="without the kernel 'absent'"):
        runtime.kernel("absent")
    with pytest.raises(LoadError, match="got meta"):
        runtime.kernel("absent", torch.device("meta"))


def test_doctor_reports_versions_targets_and_a_self_test(monkeypatch, capsys):
    status, report = doctor(monkeypatch, capsys)
    choice = _loader.choose_cpu_target(_loader.read_manifest(_loader.kernel_folder()))
    lines = [" ".join(line.split()) for line in report.splitlines()]
    assert status == 0, report
    assert f"longattn {longattn.__version__}" in lines
    assert f"CPU target {choice.extension or choice.target}" in lines
    assert all(f"not {target} {why}" in lines for target, why in choice.rejected.items())
    assert "cpu self-test passed" in " ".join(lines)


def test_doctor_fails_on_a_damaged_library(library, monkeypatch, capsys):
    library.write_bytes(b"")
    status, report = doctor(monkeypatch, capsys)
    assert status == 1 and "damaged" in report


def test_doctor_fails_on_a_wrong_number(monkeypatch, capsys):
    right = longattn.attention
    monkeypatch.setattr(longattn, "attention", lambda *arguments: right(*arguments) * 1.001)
    status, report = doctor(monkeypatch, capsys)
    assert status == 1 and "self-test FAILED" in report


def test_doctor_can_require_cuda(folder, monkeypatch, capsys):
    assert doctor(monkeypatch, capsys)[0] == 0
    assert doctor(monkeypatch, capsys, "--require-cuda")[0] == 1  # The copy has no CUDA library.


def test_a_kernel_refuses_a_stride_that_its_vectors_would_misread():
    rows, out, table = torch.ones(1, 1, 1, 32), torch.zeros(1, 1, 1, 1), torch.zeros(1, 1).int()
    arguments = {"queries": rows[..., ::2], "keys": rows[..., :16], "out": out, "table": table}
    with pytest.raises(ValueError, match=r"queries is read .* last stride must be 1"):
        launch(TABLE_SCORES, out, arguments | {"fill": 0.0})
