"""Checks which package may import which. Imports inside functions count, and so do literal names
given to `import_module` or `__import__`. Usage: check_imports.py [ROOT]
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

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
    "probes": (("vllm", "transformers"), "an adapter is handed its target and never imports it"),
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
        elif isinstance(node, ast.ImportFrom) and node.module == "tokensan":
            yield from ((node.lineno, f"tokensan.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.lineno, "." * node.level + (node.module or "")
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


def violations(root: Path) -> Iterator[str]:
    if (root / "kernels/__init__.py").exists():
        yield "kernels/__init__.py: in the checkout it would shadow Hugging Face's `kernels`"
    for package in MAY_IMPORT:
        for path in sorted((root / package).rglob("*.py")):
            file = path.relative_to(root).as_posix()
            for line, imported in imports(path.read_text(encoding="utf-8")):
                if reason := objection(file, imported):
                    yield f"{file}:{line}: imports {imported}: {reason}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(violations(root)) or 0)
