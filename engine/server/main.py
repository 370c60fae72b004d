"""Starts an engine and its front ends, and stops them together."""

import asyncio
import logging
import signal
import socket

import uvicorn

from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.errors import ConfigError
from tokensan.engine.server.driver import Driver
from tokensan.engine.server.http_api import build_app

_GRACE_SECONDS = 10

logger = logging.getLogger(__name__)


def serve(config: EngineConfig, host: str, port: int, grpc_port: int | None) -> bool:
    """Serve until a signal comes or the engine dies. Returns whether it lived to the end."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            listener.bind((host, port))  # before the model loads, which can take minutes
        except OSError as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        engine = Engine(config)
        if config.defect:
            logger.warning("running with the defect %s: one request can stop it", config.defect)
        return asyncio.run(_serve(engine, listener, grpc_port))


async def _serve(engine: Engine, listener: socket.socket, grpc_port: int | None) -> bool:
    def shut_down(*_: object) -> None:
        http.should_exit = True

    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    driver, grpc_server = Driver(engine, on_death=shut_down), None
    try:
        options = uvicorn.Config(
            build_app(driver),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        http = uvicorn.Server(options)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, shut_down)  # uvicorn raises the signal again when it is done
        if grpc_port is not None:
            from tokensan.engine.server import grpc_api

            grpc_server, grpc_port = await grpc_api.start(driver, host, grpc_port)
            logger.info("gRPC on %s:%d", host, grpc_port)
        listener.listen(options.backlog)
        logger.info("serving %s on http://%s:%d", engine.config.name, host, port)
        await http.serve([listener])
    finally:
        if grpc_server is not None:
            await grpc_server.stop(_GRACE_SECONDS)
        await driver.stop()
    return driver.death is None
