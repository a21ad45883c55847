import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clipmini.io.writing import replace_file, write_bytes


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_write_uses_full_fsync(monkeypatch, is_supported):
    calls = []

    def fake_fcntl(file, command):
        calls.append(command)
        if not is_supported:
            raise OSError("Operation not supported")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fake_fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    write_bytes(Path("file"), b"kept")
    assert calls == ([51] if is_supported else [51, "fsync"])
    assert Path("file").read_bytes() == b"kept"


def test_concurrent_writers_do_not_share_a_temporary_file():
    with replace_file(Path("file")) as first:
        first.write_bytes(b"first")
        write_bytes(Path("file"), b"second")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"first"]


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_export_leaves_no_temporary_files(run_cli, shapes_model, signal_name):
    program = f"""
import os, signal, clipmini.cli, clipmini.inference.export as export
export.write_model_card = lambda *_: os.kill(os.getpid(), signal.{signal_name})
clipmini.cli.main()"""
    args = ["export", "--ckpt_path", shapes_model, "--output=out"]
    assert subprocess.run([sys.executable, "-c", program, *args], capture_output=True).returncode in (130, 143, -9)
    assert len(list(Path().iterdir())) == (signal_name == "SIGKILL")
    run_cli(*args)
    assert list(Path().iterdir()) == [Path("out")]
