"""The start-up hook. `tokensan run` puts this folder, which holds nothing else, on PYTHONPATH.

Every Python that the command starts runs it, whatever its version and environment. So it keeps to
syntax that Python 2 can read, and brings tokensan along without adding a folder to `sys.path`,
where the packages beside tokensan could shadow the command's own.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(HERE))
SUPPORTED = sys.version_info >= (3, 10)


def warn(message):
    if sys.stderr is not None:
        sys.stderr.write(
            "tokensan: warning: " + sys.executable + " is unguarded: " + message + "\n"
        )


class TokensanFinder:
    """Asked first: the probes must be of the same version as the supervisor."""

    def find_spec(self, name, path=None, target=None):
        if name != "tokensan":
            return None
        from importlib.machinery import ModuleSpec

        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [PACKAGE_FOLDER]
        return spec


class TooOldFinder:
    """Finds nothing. An old Python is worth a warning only if it runs a model."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch":
            warn("tokensan needs Python 3.10 or later")

    find_module = find_spec


class LibraryLender:
    """Asked last: offers the probes' few pure-Python libraries to an environment without them."""

    def __init__(self, libraries):
        self.folders = dict(
            item.split("=", 1) for item in libraries.split(os.pathsep) if "=" in item
        )

    def find_spec(self, name, path=None, target=None):
        if name not in self.folders:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [self.folders[name]])


def run_hidden_sitecustomize():
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
    return this_module


def activate():
    try:
        from tokensan.probes.attaching import activation

        activation.activate()
    except Exception as error:
        warn(type(error).__name__ + ": " + str(error))


if __name__ == "sitecustomize":
    if SUPPORTED:
        sys.meta_path.insert(0, TokensanFinder())
        sys.meta_path.append(LibraryLender(os.environ.get("TOKENSAN_LIBRARIES", "")))
    else:
        sys.meta_path.insert(0, TooOldFinder())
    try:
        # Python 2 empties a module that nothing refers to.
        _keep_alive = run_hidden_sitecustomize()
    finally:
        if SUPPORTED:
            activate()
