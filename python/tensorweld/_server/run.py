"""Running the server until it is told to stop."""

import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from .._files.encoder import ExportedEncoder
from .._files.exported import ExportedModel
from .app import DecoderService
from .driver import Driver
from .embeddings import EncoderService
from .intake import Intake
from .service import Service, Settings, make_app

Stop = Callable[..., None]


def _serve(
    service: Service, name: str, bound: socket.socket, start: Callable[[Stop], None]
) -> None:
    def stop(*_: object) -> None:
        server.should_exit = True

    def begin() -> None:
        start(stop)
        bound.listen()
        host, port = bound.getsockname()[:2]
        place = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving {name} at {place}", file=sys.stderr, flush=True)

    config = uvicorn.Config(make_app(service, begin), log_level="warning", ws="none", lifespan="on")
    server = uvicorn.Server(config)
    # Once the running answers have finished, uvicorn raises the signal again for this handler.
    signal.signal(signal.SIGTERM, stop)
    server.run([bound])


def run_encoder(
    model: ExportedEncoder, bound: socket.socket, settings: Settings, max_queue: int
) -> None:
    _serve(EncoderService(settings, model, max_queue), settings.name, bound, lambda _: None)


def run(
    model: ExportedModel,
    bound: socket.socket,
    settings: Settings,
    *,
    max_queue: int,
    chat_template: str | None,
    heartbeat: Callable[[], None],
) -> None:
    driver = Driver(model._generator, max_queue, heartbeat)
    service = DecoderService(settings, Intake(model, settings.context, chat_template), driver)
    try:
        _serve(service, settings.name, bound, lambda stop: driver.start(on_failure=stop))
    finally:
        driver.stop()
    if driver.failure:
        raise RuntimeError(f"the model has failed: {driver.failure}")
