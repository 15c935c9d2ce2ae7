"""Running the server until it is told to stop."""

import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn

from .._files.encoder import ExportedEncoder
from .._files.exported import ExportedModel
from .app import DecoderService
from .driver import Driver
from .embeddings import EncoderService
from .intake import Intake
from .service import Service, Settings, make_app

Stop = Callable[..., None]

SENDING_SECONDS = 60


class _Server(uvicorn.Server):
    """A second Ctrl-C ends the answers with an error. Only a third cuts their connections."""

    def __init__(self, config: uvicorn.Config, abort: Stop | None) -> None:
        super().__init__(config)
        self._abort = abort

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT and self._abort:
            self._abort()
            self._abort = None
        else:
            super().handle_exit(sig, frame)


def _serve(
    service: Service,
    name: str,
    bound: socket.socket,
    start: Callable[[Stop], None],
    abort: Stop | None = None,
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
    server = _Server(config, abort)
    # Connections inherit this. One whose client reads nothing would hold up a shutdown for ever.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SENDING_SECONDS)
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
        _serve(service, settings.name, bound, driver.start, driver.abort)
    finally:
        driver.stop()
    if driver.failure:
        raise RuntimeError(f"the model has failed: {driver.failure}")
