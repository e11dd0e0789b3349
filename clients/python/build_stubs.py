"""Generates `ebb.v1` from the repository's proto files as the wheel is built."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Stubs(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        out, proto = Path(self.scratch.name), Path(self.root).parents[1] / "proto"
        kinds = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        files = sorted(proto.glob("ebb/v1/*.proto"))
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto}"]
        subprocess.run([*protoc, *kinds, *files], check=True)
        # So that importing any of them registers every service.
        modules = ", ".join(f"{file.stem}_pb2" for file in files)
        (out / "ebb/v1/__init__.py").write_text(f"from . import {modules}\n")
        build_data["force_include"][str(out / "ebb/v1")] = "ebb/v1"

    def finalize(
        self, version: str, build_data: dict[str, Any], artifact_path: str
    ) -> None:
        self.scratch.cleanup()
