"""Starts services as child processes, passes on their start-up events, and restarts those that exit."""

import math
import selectors
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pd.runtime.cpu_sharing import BusyFlags
from pd.runtime.process import STARTUP_EVENTS, StartupEvent, start_service
from wire.channel import Channel
from wire.process import ChildProcess, describe_exit

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30.0
STEADY_S = 10.0
"""Once a service has been ready for this long, its backoff is reset to FIRST_BACKOFF_S."""

DRAIN_GRACE_S = 5.0
"""The time that a service gets beyond its drain timeout, for a router to end the replies that are left."""


@dataclass
class SupervisedService:
    """One service, through all its restarts."""

    name: str
    package: str
    variables: dict[str, str]
    slot: int | None = None  # a node's index in the busy flags
    descriptors: tuple[int, ...] = ()  # that it inherits
    process: ChildProcess | None = None  # None until it starts, and between restarts
    start_at: float = 0.0
    ready_at: float = math.inf
    backoff_s: float = 0.0

    def drain(self, timeout_s: float) -> None:
        """Asks the service to finish its requests and exit, and waits a little longer than its drain timeout."""
        if self.process is not None:
            self.process.terminate(timeout_s + DRAIN_GRACE_S)


class Supervisor:
    """Keeps services running for as long as `events` is iterated. Leaving the context kills them all."""

    def __init__(self, busy_flags_path: Path | None = None) -> None:
        self.variables: dict[str, str] = {}  # for every service
        self._services: list[SupervisedService] = []
        self._selector = selectors.DefaultSelector()
        self._busy_flags = BusyFlags(busy_flags_path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = [service.process for service in self._services if service.process is not None]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
            process.disconnect()
        for service in self._services:
            if service.slot is not None:
                self._busy_flags.clear(service.slot)
        self._selector.close()
        self._busy_flags.close()

    def add(
        self,
        name: str,
        package: str,
        variables: dict[str, str],
        slot: int | None = None,
        descriptors: tuple[int, ...] = (),
    ) -> SupervisedService:
        """Adds a service, which starts when the next event is asked for."""
        service = SupervisedService(name, package, variables, slot, descriptors)
        self._services.append(service)
        return service

    def drain_all(self, timeout_s: float) -> None:
        """Does `SupervisedService.drain` for all services at once, within one timeout."""
        deadline = time.monotonic() + timeout_s + DRAIN_GRACE_S
        processes = [service.process for service in self._services if service.process is not None]
        for process in processes:
            process.terminate(wait_s=0)
        for process in processes:
            process.terminate(max(0.0, deadline - time.monotonic()))

    def events(self) -> Iterator[tuple[SupervisedService, StartupEvent]]:
        """Yields the services' events for ever, and meanwhile starts each service that is due."""
        while True:
            for service in self._services:
                if service.process is None and service.start_at <= time.monotonic():
                    self._start(service)

            waits_s = [service.start_at - time.monotonic() for service in self._services if service.process is None]
            for key, _ in self._selector.select(min(waits_s, default=None)):
                service, channel = key.data
                yield from ((service, event) for event in self._read_events(service, channel))

    def _start(self, service: SupervisedService) -> None:
        variables = self.variables | service.variables
        if service.slot is not None:
            variables |= self._busy_flags.variables(service.slot)
        # In a session of its own, so that Ctrl-C reaches the supervisor alone.
        service.process = start_service(
            service.package, variables, [self._busy_flags.descriptor, *service.descriptors], start_new_session=True
        )
        channel = Channel(STARTUP_EVENTS, STARTUP_EVENTS, service.process.socket)
        self._selector.register(channel, selectors.EVENT_READ, (service, channel))

    def _read_events(
        self, service: SupervisedService, channel: Channel[StartupEvent, StartupEvent]
    ) -> list[StartupEvent]:
        events = channel.receive_ready()
        if events is None:
            self._selector.unregister(channel)
            return [self._reap(service)]
        if any(event.kind == "ready" for event in events):
            service.ready_at = time.monotonic()
        return events

    def _reap(self, service: SupervisedService) -> StartupEvent:
        """Collects a service that has exited, and schedules its restart. The backoff doubles with each early crash."""
        assert service.process is not None
        service.process.disconnect()
        if service.slot is not None:
            self._busy_flags.clear(service.slot)
        status = service.process.wait()

        now = time.monotonic()
        if status == 0 or now - service.ready_at >= STEADY_S:
            service.backoff_s = FIRST_BACKOFF_S
        else:
            service.backoff_s = min(max(FIRST_BACKOFF_S, 2 * service.backoff_s), LONGEST_BACKOFF_S)
        service.process = None
        service.start_at = now + service.backoff_s
        service.ready_at = math.inf
        return StartupEvent("ended", describe_exit(status))
