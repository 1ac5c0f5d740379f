"""The tasks: their messages, their containers, and the commands that the docs give for them."""

import fnmatch
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from unittest.mock import Mock

import docker
import pytest
from docker.utils.build import exclude_paths
from invoke import Collection, Program
from invoke.parser import Parser
from support.project import CHECKOUT

import tasks
from devtasks import building, containers, images, paths, repro, testing, venvs
from devtasks.host import TaskError
from devtasks.requirements import Requirements

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]
COMMAND = re.compile(r"(?m)^(?:\w+=\S+ )*(?:scripts/dev|invoke) ([a-z].*)$")


def invoke(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "LONGATTN_ENGINE"} | variables
    command = [sys.executable, "-m", "invoke", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("build --engine docker", "No Docker engine answers. Start one"),
        ("build --engine podman", "docker or local, got 'podman'"),
        ("build --cuda-home /nowhere", "no folder at /nowhere"),
        ("build --package out", "needs at least one --kernel"),
        ("build --emit sass", "tir, llvm, asm, cuda, ptx, got 'sass'"),
        ("build --kernel tasks.py --package out --emit tir", "separate builds"),
        ("build --kernel tasks.py --package out --output out", "Leave out --output"),
        ("build --engine local --kernel tasks.py --package LICENSE", "Cannot make the folder"),
        ("check absent.py", "no file at absent.py"),
        ("shell --torch --engine docker", "Leave out --engine"),
        ("test --group unit", "got 'unit'"),
        ("test --engine local --wheel absent.whl", "no wheel at absent.whl"),
        ("test --gpu --engine local --wheel absent.whl", "not run|no wheel"),
    ],
)
def test_a_task_that_cannot_start_says_why_in_one_line(tmp_path, arguments, expected):
    result = invoke(*arguments.split(), DOCKER_HOST=f"unix://{tmp_path}/absent.sock")
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*({expected}).*\n", result.stderr), result.stderr


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("", "--cuda"),
        ("--no-cuda --jobs 3", "--jobs=3"),
        (
            "--target avx2 --target sse2 --only 'a b;*'",
            "--target=avx2 --target=sse2 '--only=a b;*'",
        ),
        ("--cuda-arch sm_89 --cuda-arch 12.0", "--cuda-arch=sm_89 --cuda-arch=12.0 --cuda"),
    ],
)
def test_flags_reach_the_compiler_as_they_were_typed(monkeypatch, arguments, flags):
    received = []
    monkeypatch.setattr(building, "build_wheel", lambda _, flags, *rest: received.extend(flags))
    command = ["invoke", "build", "--engine=local", *shlex.split(arguments)]
    Program(namespace=Collection.from_module(tasks)).run(command, exit=False)
    assert received == shlex.split(flags)


def test_the_tasks_need_only_invoke_and_dockers_sdk_whatever_torch_is_there(tmp_path):
    for name in ("torch", "tvm", "tvm_ffi", "packaging", "pyproject_metadata", "elftools", "numpy"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    code = "import tasks, devtasks.images"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, env=environment, check=True)


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        ("--kernel tasks.py", CHECKOUT / "tasks.py"),
        ("--kernel mine.py", "mine.py"),
        ("--kernel tasks.py --package out", "tasks.py"),
        ("--kernel devtasks/host.py --emit tir", CHECKOUT / "devtasks/host.py"),
    ],
)
def test_a_path_starts_at_the_checkout_or_where_the_user_stands(
    monkeypatch, tmp_path, arguments, kernel
):
    received = []
    for name in ("tasks.py", "mine.py"):
        (tmp_path / name).touch()
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setattr(paths, "CALLER", tmp_path)
    toolchain = Mock(run=lambda command, env: received.extend(command))
    monkeypatch.setattr(venvs, "toolchain", lambda: toolchain)
    monkeypatch.delenv("LONGATTN_TOOLCHAIN", raising=False)
    monkeypatch.setattr(building, "_built", [])
    command = ["invoke", "build", "--engine=local", *arguments.split()]
    Program(namespace=Collection.from_module(tasks)).run(command, exit=False)
    assert f"--kernel={tmp_path / kernel}" in received
    assert (f"--output={tmp_path / 'out'}" in received) == ("--package" in arguments)
    assert not (tmp_path / "out").exists()  # Nothing was written to it.


def test_a_shell_has_our_programs_first_whatever_the_users_settings_put_there(tmp_path):
    (tmp_path / "python").symlink_to("/bin/false")
    (tmp_path / ".bashrc").write_text(f"PATH={tmp_path}:$PATH theirs=kept")
    code = (
        "import pathlib, sys; from devtasks.venvs import Venv\n"
        "Venv(pathlib.Path(sys.prefix)).shell(pathlib.Path.home(), {})"
    )
    subprocess.run(
        ["script", "-qc", shlex.join([sys.executable, "-c", code]), os.devnull],  # A terminal.
        input=b"{ echo $theirs; type -P python nvcc cuobjdump; } >found; exit\n",
        cwd=CHECKOUT,
        env=os.environ | {"HOME": str(tmp_path)},
        capture_output=True,
        timeout=300,
    )
    theirs, *programs = (tmp_path / "found").read_text().splitlines()
    assert theirs == "kept"
    assert [program.startswith(sys.prefix) for program in programs] == [True] * 3


@pytest.mark.parametrize("name", ["Dockerfile", "docker/test/Dockerfile"])
def test_a_dockerfile_needs_no_argument_and_no_file_but_a_clones(name):
    recipe = (CHECKOUT / name).read_text()
    seen = exclude_paths(str(CHECKOUT), (CHECKOUT / ".dockerignore").read_text().split())
    sources = " ".join(re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", recipe)).split()
    assert sources
    assert all(source == "." or fnmatch.filter(seen, source) for source in sources)
    assert re.fullmatch(r"debian@sha256:\w{64}", images.pinned_base(CHECKOUT / name))


def test_every_documented_task_and_flag_exists():
    commands = [line for page in PAGES for line in COMMAND.findall(page.read_text())]
    assert len(commands) > 5
    parser = Parser(Collection.from_module(tasks).to_contexts())
    for command in commands:
        assert parser.parse_argv(shlex.split(command, comments=True)), command


@pytest.mark.parametrize(
    ("statuses", "arguments", "passes"),
    [
        ((0, 0), [], True),
        ((1, 0), [], False),
        ((0, 5), [], False),
        ((0, 5), ["-k", "some"], True),
        ((5, 5), ["-k", "none"], False),
    ],
)
def test_a_run_passes_only_if_tests_ran_and_none_failed(monkeypatch, statuses, arguments, passes):
    groups = {str(i): lambda stage, status=status: status for i, status in enumerate(statuses)}
    monkeypatch.setattr(testing, "GROUPS", groups)
    try:
        testing.run_groups(testing.Stage(None, None, None, arguments), list(groups))
    except TaskError:
        assert not passes
    else:
        assert passes


def test_a_failed_pull_gives_the_next_step(monkeypatch):
    engine = Mock()
    engine.images.get.side_effect = docker.errors.ImageNotFound("absent")
    engine.images.pull.side_effect = docker.errors.APIError("failed", explanation="no such host")
    monkeypatch.delenv(images.BASE_VARIABLE, raising=False)
    monkeypatch.setattr(shutil, "which", lambda program: None)
    with pytest.raises(TaskError) as caught:
        images._base(engine)
    assert re.match(r"error: Cannot pull debian@.*no such host\nPass --", caught.value.message)


def test_repro_fails_on_unlike_wheels_and_names_the_member(monkeypatch, tmp_path):
    def build(engine, scratch, how, arguments):
        with zipfile.ZipFile(scratch / f"{how.seed}.whl", "w") as archive:
            archive.writestr("same.py", "")
            archive.writestr("stamped.so", how.zone)
        return scratch / f"{how.seed}.whl"

    monkeypatch.setattr(repro, "_build", build)
    monkeypatch.setattr(repro, "_git", lambda *arguments: "")
    monkeypatch.setattr(repro, "_KEPT", tmp_path)
    with pytest.raises(TaskError) as caught:
        repro.check(Mock(), [])
    assert "differ in stamped.so. Both" in caught.value.message


@pytest.fixture(scope="module")
def client():
    return docker.from_env(timeout=3600)


@pytest.mark.docker
def test_the_toolchain_has_a_stub_and_no_network_and_runs_as_the_caller(client, tmp_path):
    checks = (
        "import ctypes, importlib.util, os, socket\n"
        "assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 34\n"
        "assert not importlib.util.find_spec('torch')\n"
        "assert [name for _, name in socket.if_nameindex()] == ['lo']\n"
        "open('written', 'w')\n"
    )
    with containers.start(client, images.toolchain(client), [tmp_path]) as container:
        assert container.run(["python", "-c", checks], tmp_path) == 0
        assert container.run(["sh", "-c", "exit 7"], tmp_path) == 7
    assert (tmp_path / "written").stat().st_uid == os.getuid()


@pytest.mark.docker
def test_a_killed_task_leaves_no_container(client):
    code = (
        "import docker, pathlib, sys\n"
        "from devtasks import building, containers\n"
        "with containers.start(docker.from_env(), sys.argv[1], []) as container:\n"
        "    container.run(['sh', '-c', f'echo {container.id}; sleep 600'], pathlib.Path('/'))\n"
    )
    command = [sys.executable, "-c", code, images.toolchain(client)]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as task:
        wanted = {"id": task.stdout.readline().strip()}
        assert client.api.containers(filters=wanted)
        task.kill()
    deadline = time.monotonic() + 120
    while client.api.containers(all=True, filters=wanted):
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.docker
def test_an_image_is_rebuilt_exactly_when_its_inputs_change(client, monkeypatch):
    built = []
    monkeypatch.setattr(images, "_build", lambda client, tag, *_: built.append(tag))
    monkeypatch.setattr(images, "add_sources", lambda client, tools: None)
    monkeypatch.setattr(Requirements, "pip", lambda *arguments: None)
    current = images.toolchain(client)
    assert built == []
    monkeypatch.setattr(Requirements, "read", lambda name: Requirements("apache-tvm==99\n"))
    changed = images.toolchain(client)
    assert built == [changed] and changed != current
