"""Builds the rigs: for each engine and version, a virtual environment with the official wheel.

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
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
RIGS = CHECKOUT / ".rigs"

TORCH = "torch==2.13.0"
# Requirements that are of no use without a GPU, or that pin another build of PyTorch.
LEFT_OUT = {
    "vllm": r"torch|flashinfer|nvidia|quack|tilelang|tokenspeed|humming|apache-tvm|pynvvideo|nvtx"
    r"|fastsafetensors|instanttensor|ray\[",
    "sglang": r"torch|flashinfer|nvidia|nvshmem|cuda-|quack|tilelang|humming|sgl|timm|tml-|numba"
    r"|kernels|datasets|modelscope|outlines|blobfile|py-spy|grpcio-",
}


class Recipe(NamedTuple):
    """All that decides a rig's contents: it is built again when this changes."""

    engine: str
    version: str  # "*" is the newest
    packages: list[str]  # beside the wheel's own. The plugins patch Triton, so it is pinned

    @property
    def plugin(self):
        return CHECKOUT / "tests" / f"real_{self.engine}" / "plugin"

    def stamp(self):
        project = (self.plugin / "pyproject.toml").read_text()
        return json.dumps([TORCH, self.packages, LEFT_OUT[self.engine], str(self.plugin), project])


RECIPES = {
    "0.17.1": Recipe("vllm", "0.17.1", ["triton==3.6.0", "transformers==4.57.*"]),
    "0.36.0": Recipe("vllm", "0.36.0", ["triton==3.9.0", "transformers==5.25.*", "ray"]),
    "0.35.0": Recipe("vllm", "0.35.0", ["triton==3.9.0", "transformers==5.25.*", "ray"]),
    "0.24.0": Recipe("vllm", "0.24.0", ["triton==3.6.0"]),
    "sglang": Recipe(
        "sglang", "1.0.1", ["triton==3.9.0", "dill", "opentelemetry-exporter-zipkin-json"]
    ),
}
# Whatever pip finds today, beside the packages of the newest version that is tested.
NEWEST = "newest"
VLLM_RIGS = [name for name, recipe in RECIPES.items() if recipe.engine == "vllm"]


def pip_install(rig, *arguments):
    # Most of these files are never imported; Python caches those that are.
    command = [rig / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*command, "--no-warn-conflicts", *arguments], check=True)


def cpu_requirements(rig, engine):
    (metadata,) = rig.glob(f"lib/python*/site-packages/{engine}-*.dist-info/METADATA")
    declared = email.message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist")
    left_out = re.compile(LEFT_OUT[engine], re.IGNORECASE)
    return [line for line in declared if "extra ==" not in line and not left_out.match(line)]


def installed_packages(rig):
    folders = rig.glob("lib/python*/site-packages/*.dist-info")
    return dict(sorted(folder.stem.rsplit("-", 1) for folder in folders))


def build(name):
    rig = RIGS / name
    recipe = RECIPES["0.36.0"]._replace(version="*") if name == NEWEST else RECIPES[name]
    stamp = rig / "stamp.json"
    if name != NEWEST and stamp.exists() and stamp.read_text() == recipe.stamp():
        return
    print(f"building the rig for {recipe.engine} {recipe.version} in {rig} (2 to 4 GB)", flush=True)
    started = time.monotonic()
    venv.create(rig, clear=True, symlinks=True, with_pip=True)
    pip_install(rig, "--no-deps", f"{recipe.engine}=={recipe.version}".removesuffix("==*"))
    pip_install(rig, TORCH, *recipe.packages, *cpu_requirements(rig, recipe.engine))
    pip_install(rig, "--editable", recipe.plugin)
    (rig / "packages.json").write_text(json.dumps(installed_packages(rig)))
    stamp.write_text(recipe.stamp())
    print(f"built in {time.monotonic() - started:.0f} s", flush=True)


def build_wheel(rig, folder):
    """From a copy: a build folder left in the checkout would bring deleted files back."""
    left_out = shutil.ignore_patterns(".*", "build", "dist", "tests", "*.egg-info", "tokensan-*")
    source = shutil.copytree(CHECKOUT, folder / "source", ignore=left_out)
    pip = [rig / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(rig, tokensan):
    # pip would keep an installed tokensan, as its version number is the same.
    if "tokensan" in installed_packages(rig):
        uninstall = ["-m", "pip", "uninstall", "--quiet", "--yes", "tokensan"]
        subprocess.run([rig / "bin/python", *uninstall], check=True)
    pip_install(rig, *tokensan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(RECIPES)}")
    parser.add_argument("--editable", action="store_true", help="run tokensan from the checkout")
    arguments = parser.parse_args()
    names = arguments.names or list(RECIPES)
    for name in set(names) - {*RECIPES, NEWEST}:
        parser.error(f"there is no rig {name}; the rigs are {', '.join(RECIPES)} and {NEWEST}")
    rigs = [RIGS / name for name in names]
    with ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory() as folder:  # pip uses one core
        list(pool.map(build, names))
        if arguments.editable:
            tokensan = ["--editable", CHECKOUT]
        else:
            tokensan = [build_wheel(rigs[0], Path(folder))]
        list(pool.map(install, rigs, [tokensan] * len(rigs)))


if __name__ == "__main__":
    main()
