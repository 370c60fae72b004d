"""Builds the rigs: for each vLLM version, a virtual environment with the official wheel.

python -m tests.real_vllm.build [VERSION...]
"""

import email
import json
import re
import subprocess
import sys
import time
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RIGS = CHECKOUT / ".rigs"
PLUGIN = Path(__file__).resolve().parent / "plugin"

TORCH = "torch==2.13.0"
# Installed beside each wheel's own requirements. The plugin patches Triton's interpreter, so
# Triton is pinned.
PACKAGES = {
    "0.17.1": ["triton==3.6.0", "transformers==4.57.*", "ray"],
    "0.35.0": ["triton==3.9.0", "transformers==5.25.*", "ray"],
    "0.24.0": ["triton==3.6.0"],
}
# Requirements that are of no use without a GPU, or that pin another build of PyTorch.
LEFT_OUT = re.compile(
    r"torch|flashinfer|nvidia|quack|tilelang|tokenspeed|humming|apache-tvm|pynvvideo|nvtx"
    r"|fastsafetensors|instanttensor|ray\[",
    re.IGNORECASE,
)


def pip_install(rig, *arguments):
    # Most of these files are never imported; Python caches those that are.
    command = [rig / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*command, "--no-warn-conflicts", *arguments], check=True)


def cpu_requirements(rig):
    (metadata,) = rig.glob("lib/python*/site-packages/vllm-*.dist-info/METADATA")
    declared = email.message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist")
    return [line for line in declared if "extra ==" not in line and not LEFT_OUT.match(line)]


def recipe(version):
    """All that decides a rig's contents: it is built again when this changes."""
    plugin = (PLUGIN / "pyproject.toml").read_text()
    return json.dumps([TORCH, PACKAGES[version], LEFT_OUT.pattern, str(PLUGIN), plugin])


def build(version):
    rig = RIGS / version
    stamp = rig / "stamp.json"
    if stamp.exists() and stamp.read_text() == recipe(version):
        return
    print(f"building the rig for vLLM {version} in {rig} (about 3 GB)", flush=True)
    started = time.monotonic()
    venv.create(rig, clear=True, symlinks=True, with_pip=True)
    pip_install(rig, "--no-deps", f"vllm=={version}")
    pip_install(rig, TORCH, *PACKAGES[version], *cpu_requirements(rig))
    pip_install(rig, "--editable", PLUGIN)
    stamp.write_text(recipe(version))
    print(f"built in {time.monotonic() - started:.0f} s", flush=True)


def main(versions):
    for version in versions:
        if version not in PACKAGES:
            sys.exit(f"no rig for vLLM {version}; there are rigs for {', '.join(PACKAGES)}")
    for version in versions or PACKAGES:
        build(version)


if __name__ == "__main__":
    main(sys.argv[1:])
