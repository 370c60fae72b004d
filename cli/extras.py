"""What only the built-in engine needs."""

import importlib.util

import click

_ENGINE_MODULES = (
    "fastapi",
    "grpc",
    "jinja2",
    "llguidance",
    "safetensors",
    "smg_grpc_proto",
    "transformers",
    "uvicorn",
)


def require_engine() -> None:
    if missing := [name for name in _ENGINE_MODULES if importlib.util.find_spec(name) is None]:
        raise click.ClickException(
            f"the built-in engine needs the extra `engine` ({', '.join(missing)} not found): "
            "run `pip install '.[engine]'` in tokensan's folder"
        )
