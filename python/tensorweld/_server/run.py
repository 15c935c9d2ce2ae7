"""Running the server until it is told to stop."""

import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from .._files.exported import ExportedModel
from .app import Service, Settings, make_app
from .driver import Driver
from .intake import Intake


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
    service = Service(settings, Intake(model, settings.context, chat_template), driver)

    def stop(*_: object) -> None:
        server.should_exit = True

    def begin() -> None:
        driver.start(on_failure=stop)
        bound.listen()
        host, port = bound.getsockname()[:2]
        place = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving {settings.name} at {place}", file=sys.stderr, flush=True)

    config = uvicorn.Config(make_app(service, begin), log_level="warning", ws="none", lifespan="on")
    server = uvicorn.Server(config)
    # Once the running answers have finished, uvicorn raises the signal again for this handler.
    signal.signal(signal.SIGTERM, stop)
    try:
        server.run([bound])
    finally:
        driver.stop()
    if driver.failure:
        raise RuntimeError(f"the model has failed: {driver.failure}")
