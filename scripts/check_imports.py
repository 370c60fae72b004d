"""Checks the source's shape: who may import what, import cycles, and the size of folders.

Imports inside functions count, and so do literal names given to `import_module` or `__import__`.
Usage: check_imports.py [ROOT]
"""

import ast
import graphlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

MAX_FILES_IN_A_FOLDER = 13  # without `__init__.py`
MAY_IMPORT = {
    "tracer": set(),
    "kernels": set(),
    "engine": {"kernels"},
    "probes": {"tracer", "kernels"},
    "exporters": {"tracer"},
    "cli": {"tracer", "kernels", "engine", "probes", "exporters"},
}
_NO_TORCH = (("torch", "triton"), "it runs in the supervisor, which never loads torch")
FORBIDDEN = {
    "tracer": _NO_TORCH,
    "exporters": _NO_TORCH,
    "probes": (
        ("vllm", "sglang", "transformers"),
        "an adapter is handed its target, and never imports it",
    ),
}
# Loaded by every wrapped process, in whatever environment: only the standard library, and tokensan.
START_UP = (
    "cli/startup/sitecustomize.py",
    "probes/__init__.py",
    "probes/activation.py",
    "probes/attaching/__init__.py",
    "probes/attaching/import_watch.py",
    "probes/attaching/targets.py",
)


def imports(source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and node.args:
            function = getattr(node.func, "attr", getattr(node.func, "id", None))
            name = getattr(node.args[0], "value", None)
            if function in ("import_module", "__import__") and isinstance(name, str):
                yield node.lineno, name


def objection(file: str, imported: str) -> str | None:
    package = file.partition("/")[0]
    top, second, *_ = (*imported.split("."), "")
    if not top or top in MAY_IMPORT:
        return "imports are absolute, and start with `tokensan.`"
    if top == "tokensan":
        allowed = second in {package, "", *MAY_IMPORT[package]}
        return None if allowed else f"{package} may not import {second}"
    if file in START_UP and top not in {*sys.stdlib_module_names, "sitecustomize"}:
        return "start-up code uses only the standard library"
    names, reason = FORBIDDEN.get(package, ((), ""))
    return reason if top in names else None


def public_names(root: Path) -> set[str]:
    path = root / "probes/__init__.py"
    for node in ast.parse(path.read_text(encoding="utf-8") if path.exists() else "").body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return {f"tokensan.probes.{name}" for name in ast.literal_eval(node.value)}
    return set()


def is_private_to(file: str, imported: str, public: set[str]) -> bool:
    """Return whether `file` is an adapter's, and `imported` is neither public nor its own."""
    if not (file.startswith("probes/adapters/") and imported.startswith("tokensan.")):
        return False
    own = "tokensan." + ".".join(file.removesuffix(".py").split("/")[:3])
    return imported not in public and not f"{imported}.".startswith(f"{own}.")


def cycle(imported_by_file: dict[str, list[str]]) -> list[str]:
    names = {
        "tokensan." + file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file
        for file in imported_by_file
    }
    graph = {
        file: {names.get(each) or names.get(each.rpartition(".")[0]) for each in imported} - {file}
        for file, imported in imported_by_file.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def violations(root: Path) -> Iterator[str]:
    if (root / "kernels/__init__.py").exists():
        yield "kernels/__init__.py: in the checkout it would shadow Hugging Face's `kernels`"
    public, imported_by_file, folders = public_names(root), {}, Counter()
    for path in sorted(path for package in MAY_IMPORT for path in (root / package).rglob("*.py")):
        file, found = path.relative_to(root).as_posix(), [*imports(path.read_text("utf-8"))]
        imported_by_file[file] = [imported for _, imported in found]
        folders[file.rpartition("/")[0]] += path.name != "__init__.py"
        for line, imported in found:
            if reason := objection(file, imported):
                yield f"{file}:{line}: imports {imported}: {reason}"
            elif is_private_to(file, imported, public):
                yield f"{file}:{line}: imports {imported}: an adapter uses only public names"
    if files := cycle(imported_by_file):
        yield f"{files[0]}: an import cycle: {' -> '.join(files)}"
    for folder, count in folders.items():
        if count > MAX_FILES_IN_A_FOLDER:
            yield f"{folder}: {count} source files; split the folder by job"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(violations(root)) or 0)
