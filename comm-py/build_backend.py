"""maturin's build back end, with the `unicomm` command added to the wheel.

The command starts itself again as an agent, so it has to be a program and not a script. maturin builds either
a module or programs, and copies whatever else it finds in its data folder.
"""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist as build_sdist
from maturin import get_requires_for_build_editable as get_requires_for_build_editable
from maturin import get_requires_for_build_sdist as get_requires_for_build_sdist
from maturin import get_requires_for_build_wheel as get_requires_for_build_wheel

SCRIPTS = Path(__file__).parent / "wheel.data" / "scripts"
SCRIPTS.mkdir(parents=True, exist_ok=True)


def _add_command(settings: dict[str, Any] | None) -> None:
    profile = [word for word in maturin.get_maturin_pep517_args(settings) if word.startswith("--profile=")]
    build = ["cargo", "build", "--locked", "--package=comm-cli", "--bin=unicomm", *(profile or ["--release"])]
    output = subprocess.check_output([*build, "--message-format=json-render-diagnostics"])
    [program] = filter(None, (json.loads(line).get("executable") for line in output.splitlines()))
    shutil.copy(program, SCRIPTS)


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _add_command(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _add_command(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
