"""Engines and client settings unlike ours, played by a mock on a socket of its own."""

import http.server
import json
import os
import socket
import socketserver
import tempfile
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from devtasks import engines, host, images
from devtasks.pip import Python


class Handler(http.server.BaseHTTPRequestHandler):
    """Has the base image unless told otherwise, accepts builds, and starts no container."""

    def do_GET(self):
        path = urlsplit(self.path).path
        if path.endswith("/version"):
            self.reply(200, {"ApiVersion": "1.44"})
        elif path.endswith("/info"):
            self.reply(200, self.server.info)
        elif "/images/longattn-" in path or ("/images/" in path and not self.server.has_base):
            self.reply(404, {"message": "No such image"})
        else:
            self.reply(200, {"Id": "sha256:" + "1" * 64} if "/images/" in path else [])

    def do_POST(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"]))
        if url.path.endswith("/build"):
            self.server.builds.append({k: v for k, (v,) in parse_qs(url.query).items()})
            self.reply(200, {"stream": "built"})
        elif url.path.endswith("/images/create"):
            self.server.has_base = True
            self.reply(200, {"status": "pulled"})
        else:
            self.server.container = json.loads(body)
            self.reply(500, {"message": "no container"})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def engine(tmp_path, monkeypatch):
    def pip(python, arguments):
        server.pip = arguments
        arguments[arguments.index("--dest") + 1].mkdir()

    with (
        tempfile.TemporaryDirectory() as short,  # A socket's path has at most 107 bytes.
        socketserver.ThreadingUnixStreamServer(f"{short}/socket", Handler) as server,
    ):
        server.info, server.builds, server.has_base = {"Architecture": "x86_64"}, [], True
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("DOCKER_", "LONGATTN_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{short}/socket")
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        (tmp_path / "config.json").write_text("{}")
        monkeypatch.setattr(host, "BUILD", tmp_path / "build")
        monkeypatch.setattr(Python, "pip", pip)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def enter_toolchain():
    with (
        pytest.raises(host.TaskError, match="Docker failed: no container"),
        engines.choose.__wrapped__("docker").toolchain([]),
    ):
        pass


def test_a_new_toolchain_has_the_pinned_base_and_gets_the_stable_tag(engine):
    enter_toolchain()
    tools, whole = engine.builds
    assert json.loads(tools["buildargs"])["BASE"].startswith("debian@sha256:")
    assert (tools["t"], whole["t"]) == (engine.container["Image"], "longattn-toolchain:latest")
    assert images.pinned_base(host.DOCKER / "test" / "Dockerfile") == images.pinned_base()


@pytest.mark.parametrize(
    ("reported", "machine"), [("amd64", "x86_64"), ("arm64", "aarch64"), ("aarch64", "aarch64")]
)
def test_wheels_are_for_the_engines_processor_however_it_is_spelled(engine, reported, machine):
    engine.info["Architecture"] = reported
    enter_toolchain()
    assert f"--platform=manylinux_2_28_{machine}" in engine.pip


@pytest.mark.filterwarnings("ignore:docker-credential-no not installed")
@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize(
    "config",
    [{"credHelpers": {"registry.invalid": "stale"}}, {"credsStore": "stale"}, {"credsStore": "no"}],
)
def test_a_broken_credential_helper_stops_nothing(engine, tmp_path, monkeypatch, config, has_base):
    (tmp_path / "config.json").write_text(json.dumps(config))
    helper = tmp_path / "docker-credential-stale"
    helper.write_text("#!/bin/sh\necho Log in again\nexit 1\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    engine.has_base = has_base
    enter_toolchain()
    assert engine.builds


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "NO_PROXY"])
def test_a_proxy_reaches_the_build_in_both_cases(engine, monkeypatch, name):
    monkeypatch.setenv(name, "proxy.invalid")
    enter_toolchain()
    arguments = json.loads(engine.builds[0]["buildargs"])
    assert arguments[name.lower()] == arguments[name.upper()] == "proxy.invalid"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("seccomp", ("7:8", None, None)),
        ("selinux", ("7:8", ["label=disable"], None)),
        ("userns", ("7:8", None, "host")),
        ("rootless", ("0:0", None, None)),
    ],
)
def test_a_container_may_write_to_the_callers_folders(engine, monkeypatch, option, expected):
    engine.info["SecurityOptions"] = [f"name={option}"]
    monkeypatch.setattr(os, "getuid", lambda: 7)
    monkeypatch.setattr(os, "getgid", lambda: 8)
    enter_toolchain()
    user, settings = engine.container["User"], engine.container["HostConfig"]
    assert (user, settings.get("SecurityOpt"), settings.get("UsernsMode")) == expected


def test_a_socket_without_permission_is_not_called_no_engine(engine, monkeypatch, capsys):
    def refuse(*arguments):  # No mode of a file would keep root out.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    with pytest.raises(host.TaskError, match="no permission to use Docker's socket"):
        engines.choose.__wrapped__("docker")
    assert engines.choose.__wrapped__(None).name == "local"
    assert "no permission" in capsys.readouterr().out
