"""The choice of a CPU library, for any machine."""

import platform

import pytest
import torch

from longattn._spec.targets import CPU_TARGETS, EXTENSIONS
from longattn.runtime import _targets
from longattn.runtime._targets import Machine, choose

FEATURES = {target.name: frozenset(target.features) for target in CPU_TARGETS}
ALL = list(FEATURES)


def linux(features, processor="x86_64"):
    return Machine("Linux", processor, frozenset(features))


@pytest.mark.parametrize("target", CPU_TARGETS, ids=ALL)
def test_the_best_target_is_chosen_and_every_other_has_a_reason(target):
    choice = choose(linux(target.features, target.machine), ALL)
    assert choice.target == target.name
    assert set(choice.rejected) == {*ALL, "avx512bf16", "neonbf16"} - {target.name}
    assert choice.extension is None


@pytest.mark.parametrize("base", EXTENSIONS)
def test_an_extension_is_used_unless_its_base_is_asked_for(base):
    extension = EXTENSIONS[base]
    machine = linux(extension.features, extension.machine)
    for requested, used in (None, extension.name), (extension.name, extension.name), (base, None):
        choice = choose(machine, ALL, requested)
        assert (choice.target, choice.extension) == (base, used)
    lacking = linux(extension.features[:-1], extension.machine)
    assert choose(lacking, ALL, extension.name).target is None


@pytest.mark.parametrize("feature", sorted(FEATURES["avx512"]))
def test_one_missing_feature_rules_a_target_out(feature):
    choice = choose(linux(FEATURES["avx512"] - {feature}), ALL)
    assert choice.target == ("sse2" if feature in FEATURES["avx2"] else "avx2")
    assert choice.rejected["avx512"] == f"this processor lacks {feature}"


def test_a_target_that_was_not_built_is_passed_over():
    choice = choose(linux(FEATURES["avx512"]), ["avx2", "sse2"])
    assert choice.target == "avx2"
    assert choice.rejected["avx512"] == "not in this build"
    assert choice.rejected["sse2"] == "avx2 is faster"


@pytest.mark.parametrize(("requested", "chosen"), [("sse2", "sse2"), ("avx512", None), ("x", None)])
def test_a_request_is_obeyed_or_refused_but_never_replaced(requested, chosen):
    choice = choose(linux(FEATURES["avx2"]), ALL, requested)
    assert choice.target == chosen
    assert choice.rejected["avx2"] == f"LONGATTN_CPU_TARGET asks for {requested!r}"


@pytest.mark.parametrize(
    ("machine", "word"),
    [
        (Machine("Windows", "AMD64", frozenset()), "Windows"),
        (Machine("Darwin", "x86_64", FEATURES["avx2"]), "Darwin"),
        (linux([], "ppc64le"), "ppc64le"),
    ],
)
def test_an_unsupported_machine_gets_nothing(machine, word):
    choice = choose(machine, ALL)
    assert choice.target is None
    assert all(word in choice.rejected[name] for name in ALL)


@pytest.mark.parametrize(
    ("capability", "chosen"), [("AVX512", "avx512"), ("AVX2", "avx2"), ("DEFAULT", "sse2")]
)
def test_a_simulated_processor_overrules_proc_cpuinfo(monkeypatch, tmp_path, capability, chosen):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"fpu: yes\nflags: {' '.join(FEATURES['avx512'])}")
    monkeypatch.setattr(_targets, "Path", lambda name: cpuinfo)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert choose(_targets.this_machine(), ALL).target == chosen
