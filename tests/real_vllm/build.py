"""Builds the rigs: for each vLLM version, a virtual environment with the official wheel.

A rig that is up to date is kept. tokensan is then installed into it from a fresh wheel.
"""

import argparse
import email
import json
import re
import shutil
import subprocess
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RIGS = CHECKOUT / ".rigs"
PLUGIN = Path(__file__).resolve().parent / "plugin"

TORCH = "torch==2.13.0"
# Installed beside each wheel's own requirements. The plugin patches Triton's interpreter, so
# Triton is pinned.
PACKAGES = {
    "0.17.1": ["triton==3.6.0", "transformers==4.57.*"],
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


def installed_packages(rig):
    folders = rig.glob("lib/python*/site-packages/*.dist-info")
    return dict(sorted(folder.stem.rsplit("-", 1) for folder in folders))


def recipe(version):
    """All that decides a rig's contents: it is built again when this changes."""
    plugin = (PLUGIN / "pyproject.toml").read_text()
    return json.dumps([TORCH, PACKAGES[version], LEFT_OUT.pattern, str(PLUGIN), plugin])


def build(version):
    rig = RIGS / version
    stamp = rig / "stamp.json"
    if stamp.exists() and stamp.read_text() == recipe(version):
        return
    print(f"building the rig for vLLM {version} in {rig} (3 to 4 GB)", flush=True)
    started = time.monotonic()
    venv.create(rig, clear=True, symlinks=True, with_pip=True)
    pip_install(rig, "--no-deps", f"vllm=={version}")
    pip_install(rig, TORCH, *PACKAGES[version], *cpu_requirements(rig))
    pip_install(rig, "--editable", PLUGIN)
    (rig / "packages.json").write_text(json.dumps(installed_packages(rig)))
    stamp.write_text(recipe(version))
    print(f"built in {time.monotonic() - started:.0f} s", flush=True)


def build_wheel(rig, folder):
    """From a copy: a build folder left in the checkout would bring deleted files back."""
    left_out = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.egg-info", "tokensan-*")
    source = shutil.copytree(CHECKOUT, folder / "source", ignore=left_out)
    pip = [rig / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", help=f"default: {' '.join(PACKAGES)}")
    parser.add_argument("--editable", action="store_true", help="run tokensan from the checkout")
    arguments = parser.parse_args()
    versions = arguments.versions or list(PACKAGES)
    for version in versions:
        if version not in PACKAGES:
            parser.error(f"no rig for vLLM {version}; there are rigs for {', '.join(PACKAGES)}")
    with ThreadPoolExecutor() as pool:  # pip uses one core
        list(pool.map(build, versions))
    rigs = [RIGS / version for version in versions]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.editable:
            tokensan = ["--editable", CHECKOUT]
        else:
            tokensan = [build_wheel(rigs[0], Path(folder))]
        for rig in rigs:
            # pip would keep an installed tokensan, as its version number is the same.
            if "tokensan" in installed_packages(rig):
                uninstall = ["-m", "pip", "uninstall", "--quiet", "--yes", "tokensan"]
                subprocess.run([rig / "bin/python", *uninstall], check=True)
            pip_install(rig, *tokensan)


if __name__ == "__main__":
    main()
