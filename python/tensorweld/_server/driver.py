"""The thread that steps the generator, and the jobs through which handlers get its events."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable

from .._files.generator import Generator, Ticket
from .choice import Choice, Piece
from .errors import ApiError

# A handler's work takes a core from the model. So but for its first and its last, a job's tokens
# are handed over together, and the more seldom the more jobs there are.
_SECONDS_FOR_EACH_JOB, _SHORTEST_WAIT, _LONGEST_WAIT = 0.006, 0.03, 0.2
_HEARTBEAT_SECONDS = 20


class Job:
    """The choices of one request. Handlers use it on the event loop."""

    def __init__(self, choices: list[Choice], on_close: Callable[["Job"], None]) -> None:
        self.choices, self._on_close = choices, on_close
        self.tickets: list[Ticket] = []  # the driver sets them
        self.failure: ApiError | None = None
        self.is_closed = False
        self.news = asyncio.Event()
        self.has_begun = False

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.news.set()
            self._on_close(self)

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        try:
            while not self.is_closed and not all(each.is_finished for each in self.choices):
                await self.news.wait()
                self.news.clear()
                if self.failure:
                    raise self.failure
                found = []
                for choice, ticket in zip(self.choices, self.tickets, strict=False):
                    while len(ticket) and not choice.is_finished:
                        found.append(choice.take(ticket.take()))
                    if choice.is_finished and not ticket.is_over:
                        ticket.cancel()
                if found:
                    yield found
        finally:
            self.close()


class Driver:
    def __init__(
        self, generator: Generator, most_choices: int, heartbeat: Callable[[], None]
    ) -> None:
        self._generator, self._most_choices, self._heartbeat = generator, most_choices, heartbeat
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []  # the thread's own
        self._choices = 0  # the loop's own
        self._thread = threading.Thread(target=self._run, name="tensorweld-steps")
        self._handed_over = 0.0
        self._is_aborted = False
        self.stats = generator.stats()
        self.failure: Exception | None = None

    def start(self, on_failure: Callable[[], None]) -> None:
        self._loop, self._on_failure = asyncio.get_running_loop(), on_failure
        self._thread.start()

    def stop(self) -> None:
        self._arrivals.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def abort(self) -> None:
        """Has every job fail at the next step. A signal's handler may call it."""
        self._is_aborted = True

    def check_room(self, choices: int) -> None:
        if self.failure:
            raise ApiError(f"the model has failed: {self.failure}", status=503)
        if choices > self._most_choices:
            raise ApiError(f"this server holds {self._most_choices} choices at most", "n")
        if self._choices + choices > self._most_choices:
            message = f"the queue is full, at {self._most_choices} choices: try again later"
            raise ApiError(message, status=429, code="queue_full")

    def submit(self, choices: list[Choice]) -> Job:
        self.check_room(len(choices))
        self._choices += len(choices)
        job = Job(choices, self._release)
        self._arrivals.put(job)
        return job

    def _release(self, job: Job) -> None:
        self._choices -= len(job.choices)

    # On the thread

    def _wake(self, jobs: list[Job]) -> None:
        def wake() -> None:
            for job in jobs:
                job.news.set()

        if jobs:
            self._loop.call_soon_threadsafe(wake)

    def _admit(self, job: Job) -> None:
        try:
            if self.failure:
                raise self.failure
            job.tickets = [self._generator.submit(choice.work) for choice in job.choices]
            self._jobs.append(job)
        except Exception as error:
            job.failure = ApiError(str(error), status=503)
            self._wake([job])

    def _take_arrivals(self) -> bool:
        """Waits while there is nothing to do. False once the server stops."""
        while not self._jobs or not self._arrivals.empty():
            if self._arrivals.empty() and self._generator.take_memory():
                continue
            try:
                job = self._arrivals.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                self._heartbeat()
                continue
            if job is None:
                return False
            self._admit(job)
        return True

    def _fail_all(self, message: str) -> None:
        for job in self._jobs:
            job.failure = ApiError(message, status=503)
        self._wake(self._jobs)
        self._jobs = []

    def _step(self) -> None:
        if self._is_aborted:
            self._fail_all("the server was told to stop at once")
            return
        for job in self._jobs:
            for ticket in job.tickets if job.is_closed else ():
                ticket.cancel()
        self._generator.step()
        now = time.monotonic()
        wait = min(max(_SECONDS_FOR_EACH_JOB * len(self._jobs), _SHORTEST_WAIT), _LONGEST_WAIT)
        is_due = now >= self._handed_over + wait
        woken, going = [], []
        for job in self._jobs:
            has_ended = all(ticket.has_ended for ticket in job.tickets)
            if has_ended or ((is_due or not job.has_begun) and any(map(len, job.tickets))):
                job.has_begun = True
                woken.append(job)
            if not has_ended:
                going.append(job)
        if is_due or len(going) < len(self._jobs):
            self.stats = self._generator.stats()
        if is_due:
            self._handed_over = now
        self._jobs = going
        self._wake(woken)

    def _run(self) -> None:
        while True:
            try:
                while self._take_arrivals():
                    self._step()
                return
            except Exception as error:  # a rank is lost
                self.failure, self._heartbeat = error, lambda: None
                self._fail_all(f"the model has failed: {error}")
                self._on_failure()
