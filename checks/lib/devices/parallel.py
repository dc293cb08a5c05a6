"""Works on all of a node's devices at the same time, with one thread for each."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

from fleetcheck.checks.lib.devices.selection import Device
from fleetcheck.checks.lib.devices.workload import on_each
from fleetcheck.checks.lib.text import some
from fleetcheck.checks.observations import Observation, Step

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# Observations wait for the slowest device, to come in the devices' order. After this long without
# news they go out anyway, so that one hung GPU does not lose those of the others.
_HOLD_SECONDS = 2.0
_Work = Callable[[Device], Iterator[Observation]]
# A thread's number, and its next observation, its exception, or None at its end.
_Event = tuple[int, Observation | BaseException | None]


def side_by_side(
    devices: Iterable[Device], work: Callable[[Device], Generator[Observation, None, Result | None]]
) -> Generator[Observation, None, dict[Device, Result]]:
    """Return what `work` returned for each device, without those that raised or returned None."""
    results: dict[Device, Result | None] = dict.fromkeys(devices)

    def keep_result(device: Device) -> Iterator[Observation]:
        results[device] = yield from work(device)

    groups = _groups(list(results))
    yield from _in_threads(groups, keep_result) if groups[1:] else on_each([*results], keep_result)
    return {device: result for device, result in results.items() if result is not None}


def timed_side_by_side(
    devices: Iterable[Device],
    time: Callable[[Device], Generator[Observation, None, Result | None]],
    is_slow: Callable[[Device, Result], bool],
) -> Generator[Observation, None, dict[Device, Result]]:
    """As `side_by_side`, but a device that seems slow is timed again by itself.

    Each thread spins while it waits for its GPU. With fewer cores than GPUs, they delay each other.
    """
    devices = list(devices)
    results = yield from side_by_side(devices, time)
    for device in [d for d in results if devices[1:] and is_slow(d, results[d])]:
        del results[device]
        results |= yield from side_by_side([device], time)
    return {device: results[device] for device in devices if device in results}


def _groups(devices: list[Device]) -> list[list[Device]]:
    """Devices that share their memory take turns, or they would slow each other down."""
    groups: dict[object, list[Device]] = {}
    for device in devices:
        memory = "host" if device.uses_host_memory() else device.gpu or device
        groups.setdefault(memory, []).append(device)
    return list(groups.values())


def _in_threads(groups: list[list[Device]], work: _Work) -> Iterator[Observation]:
    events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
    for number, group in enumerate(groups):
        # A thread that is stuck in the driver must not keep the process alive.
        threading.Thread(target=_report, args=(number, group, work, events), daemon=True).start()
    steps = {number: f"start on {group[0].subject}" for number, group in enumerate(groups)}
    held: list[list[Observation]] = [[] for _ in groups]
    errors = []
    while steps:
        # A hang is reported at the last step, so it names only the devices that still work.
        yield Step(some(list(steps.values()), separator="; "))
        try:
            number, event = events.get(timeout=_HOLD_SECONDS)
        except queue.Empty:
            yield from _release(held)
            number, event = events.get()
        if isinstance(event, Step):
            steps[number] = event.text
        elif isinstance(event, BaseException):
            errors.append(event)
        elif event is None:
            del steps[number]
        else:
            held[number].append(event)
    yield from _release(held)
    if errors:
        raise errors[0]


def _report(
    number: int, group: list[Device], work: _Work, events: queue.SimpleQueue[_Event]
) -> None:
    try:
        for seen in on_each(group, work):
            events.put((number, seen))
    except BaseException as error:
        events.put((number, error))
    events.put((number, None))


def _release(held: list[list[Observation]]) -> Iterator[Observation]:
    for observations in held:
        yield from observations
        observations.clear()


def computed_once(
    keep: int,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Cache the last `keep` results. One thread computes a result, and the others wait for it."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        lock = threading.Lock()
        cached: Callable[..., Result] = lru_cache(keep)(function)

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Result:
            with lock:
                return cached(*arguments, **options)

        return call

    return decorate
