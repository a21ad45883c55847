"""./run, with a fake Python that only records its pip commands."""

import subprocess
import sys
from pathlib import Path

from helpers import REPOSITORY

VERSION = (REPOSITORY / ".python-version").read_text().strip()
FAKE_PYTHON = """#!/bin/sh
PATH=/usr/bin:/bin
case "$*" in
  "-m venv"*) mkdir -p "$3/bin" && cp "$0" "$3/bin/" && ln -s "$(which echo)" "$3/bin/clipmini" ;;
  "-m pip"*) echo "$*" >> "$WORKING_DIRECTORY/installs.txt"; test ! -e "$WORKING_DIRECTORY/offline" ;;
esac
"""


def install_fake_python(version):
    Path("bin").mkdir(exist_ok=True)
    Path(f"bin/python{version}").write_text(FAKE_PYTHON)
    Path(f"bin/python{version}").chmod(0o755)


def run_script():
    environment = {"PATH": str(Path("bin").absolute()), "CLIPMINI_VENV": "venv", "WORKING_DIRECTORY": str(Path.cwd())}
    command = [sys.executable, REPOSITORY / "run", "clipmini", "output"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_installs_once_with_constraints():
    install_fake_python(VERSION)
    assert run_script().stdout == run_script().stdout == "output\n"
    [install_command] = Path("installs.txt").read_text().splitlines()
    assert "constraints.txt" in install_command


def test_missing_python_error_says_how_to_install_it():
    install_fake_python("3.11")
    assert f"uv python install {VERSION}" in run_script().stderr
    assert not Path("venv").exists()


def test_failed_install_is_retried():
    install_fake_python(VERSION)
    Path("offline").touch()
    assert "install failed" in run_script().stderr
    Path("offline").unlink()
    assert run_script().stdout == "output\n"


def test_foreign_directory_is_not_deleted():
    install_fake_python(VERSION)
    Path("venv").mkdir()
    Path("venv/thesis.txt").touch()
    assert "Delete it" in run_script().stderr
    assert Path("venv/thesis.txt").exists()
