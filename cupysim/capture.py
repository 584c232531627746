"""Stream capture: which streams and events are in one, and what CUDA refuses meanwhile.

The rules are those of the programming guide's "Creating a Graph Using Stream Capture", and of the reference
for cudaThreadExchangeStreamCaptureMode. CuPy has no such call, so every thread is in the default mode.
"""

import atexit
import sys
import threading
from collections.abc import Hashable, Iterable
from ctypes import py_object
from dataclasses import dataclass, field
from typing import NamedTuple

from cupy_backends.cuda.api import runtime

from .graph import Graph, Work, kernel_work
from .native import machine

_INVALID_VALUE, _ILLEGAL_STATE = 1, 401
_UNSUPPORTED, _INVALIDATED, _MERGE, _UNMATCHED, _UNJOINED = range(900, 905)
_ISOLATION, _IMPLICIT, _CAPTURED_EVENT, _WRONG_THREAD = range(905, 909)
_LEGACY, _PER_THREAD = (0, 1), 2  # streams
_GLOBAL, _THREAD_LOCAL, RELAXED = range(3)  # modes

machine.set_capture_hooks.restype, machine.set_capture_hooks.argtypes = None, [py_object]


@dataclass(eq=False)
class _Capture:
    origin: Hashable
    mode: int
    thread: int
    graph: Graph = field(default_factory=Graph)
    broken_by: str = ""


@dataclass
class _Member:
    """A stream in a capture."""

    capture: _Capture
    device: int
    blocking: bool
    follows: set[int]  # the graph's nodes that its next work depends on


class _Mark(NamedTuple):
    """Where in a capture an event was last recorded."""

    capture: _Capture
    follows: frozenset[int]


_members: dict[Hashable, _Member] = {}
_events: dict[int, _Mark | None] = {}  # None for one that was last recorded outside any capture


def _key(stream: int) -> Hashable:
    return (stream, threading.get_ident(), machine.cuda_getDevice()) if stream == _PER_THREAD else stream


def _refusal(status: int, reason: str, broken: Iterable[_Capture] = ()) -> Exception:
    """CUDA's own error, with the reason as a note. It invalidates the `broken` captures."""
    for capture in broken:
        capture.broken_by = capture.broken_by or reason
    error: Exception = runtime.CUDARuntimeError(status)
    error.add_note(f"cupysim: {reason}")
    return error


def _check_valid(capture: _Capture) -> None:
    if capture.broken_by:
        raise _refusal(_INVALIDATED, f"the capture was invalidated by {capture.broken_by}")


def _join(stream: int, capture: _Capture) -> _Member:
    blocking = not runtime.streamGetFlags(stream) & runtime.streamNonBlocking
    member = _members[_key(stream)] = _Member(capture, machine.cuda_getDevice(), blocking, set())
    machine.set_capture_hooks(sys.modules[__name__])
    return member


def _dissolve(capture: _Capture) -> None:
    for key, member in list(_members.items()):
        if member.capture is capture:
            del _members[key]
    if not _members:
        machine.set_capture_hooks(py_object())


@atexit.register
def _abandon_all() -> None:
    """CuPy frees memory until the very end of the process, by when this module is gone."""
    _members.clear()
    machine.set_capture_hooks(py_object())


def _on_this_device() -> list[_Member]:
    return [member for member in list(_members.values()) if member.device == machine.cuda_getDevice()]


def _member(stream: int, action: str, *, invalidates: bool = True) -> _Member | None:
    """The stream's part in a capture. The legacy stream has none, but waits for all blocking streams."""
    if not _members:
        return None
    if stream in _LEGACY and (blocked := [each.capture for each in _on_this_device() if each.blocking]):
        reason = f"{action} on the legacy stream while a blocking stream is captured"
        raise _refusal(_IMPLICIT, reason, blocked if invalidates else ())
    return _members.get(_key(stream))


def begin(stream: int, mode: int) -> None:
    if mode not in (_GLOBAL, _THREAD_LOCAL, RELAXED):
        raise _refusal(_INVALID_VALUE, f"there is no capture mode {mode}")
    if stream in _LEGACY:
        raise _refusal(_UNSUPPORTED, "the legacy stream cannot be captured")
    if _key(stream) in _members:
        raise _refusal(_ILLEGAL_STATE, "the stream is being captured already")
    _join(stream, _Capture(_key(stream), mode, threading.get_ident()))


def end(stream: int) -> Graph:
    if (member := _members.get(_key(stream))) is None:
        raise _refusal(_ILLEGAL_STATE, "the stream is not being captured")
    capture = member.capture
    if capture.origin != _key(stream):
        raise _refusal(_UNMATCHED, "ending the capture on another stream than it began on", [capture])
    if capture.mode != RELAXED and capture.thread != threading.get_ident():
        raise _refusal(_WRONG_THREAD, "ending the capture on another thread than it began on", [capture])
    _dissolve(capture)
    _check_valid(capture)
    if len(member.follows) < len(capture.graph):
        raise _refusal(_UNJOINED, "the capturing stream never waited for the work of a stream that joined it")
    return capture.graph


def enqueue(stream: int, action: str, work: Work) -> None:
    """Does the work at once, or adds it to the stream's capture."""
    if not _added(stream, action, work):
        work(stream)


def _added(stream: int, action: str, work: Work) -> bool:
    if (member := _member(stream, action)) is None:
        return False
    _check_valid(member.capture)
    member.follows.add(member.capture.graph.add(work))
    return True


def check_uncaptured(stream: int, action: str) -> None:
    """For what no graph can hold, such as a wait of the host."""
    if member := _member(stream, action):
        raise _refusal(_UNSUPPORTED, f"{action} on a stream that is being captured", [member.capture])


def check_device_wait() -> None:
    if captures := [member.capture for member in _on_this_device()]:
        raise _refusal(_UNSUPPORTED, "waiting for a device while one of its streams is captured", captures)


def forget_stream(stream: int) -> None:
    if (member := _members.get(stream)) and member.capture.origin == stream:
        _dissolve(member.capture)


# Events


def record_event(event: int, stream: int) -> None:
    member = _member(stream, "recording an event")
    if member:
        _check_valid(member.capture)
    _events[event] = _Mark(member.capture, frozenset(member.follows)) if member else None


def wait_for_event(stream: int, event: int) -> None:
    member = _member(stream, "waiting for an event")
    own = [member.capture] if member else []
    if (mark := _events.get(event)) is None:
        if member and event in _events:
            raise _refusal(_ISOLATION, "waiting, in a capture, for an event from outside it", own)
        return
    if all(each.capture is not mark.capture for each in list(_members.values())):
        raise _refusal(_ISOLATION, "waiting for an event of a capture that has ended", own)
    _check_valid(mark.capture)
    if stream in _LEGACY:
        raise _refusal(_IMPLICIT, "waiting for a captured event on the legacy stream", [mark.capture])
    if member and member.capture is not mark.capture:
        raise _refusal(_MERGE, "waiting for an event of another capture", [*own, mark.capture])
    (member or _join(stream, mark.capture)).follows |= mark.follows


def check_event_read(event: int) -> None:
    if mark := _events.get(event):
        raise _refusal(_CAPTURED_EVENT, "asking about an event that is part of a capture", [mark.capture])


def forget_event(event: int) -> None:
    _events.pop(event, None)


# machine/driver.c calls the rest too, while any stream is being captured.


def is_capturing(stream: int) -> bool:
    member = _member(stream, "asking about a capture", invalidates=False)
    if member and member.capture.broken_by:  # CuPy's wrapper raises this itself
        raise RuntimeError(
            "the stream was capturing, but an error has invalidated the capture sequence: "
            + member.capture.broken_by
        )
    return member is not None


def check_unsafe(action: str) -> None:
    """For a call that no capture sees, and that only the relaxed mode allows beside one."""
    thread = threading.get_ident()
    strict = [
        capture
        for capture in (member.capture for member in list(_members.values()))
        if capture.mode == _GLOBAL or (capture.mode == _THREAD_LOCAL and capture.thread == thread)
    ]
    if strict:
        raise _refusal(_UNSUPPORTED, f"{action} during a capture that is not in the relaxed mode", strict)


def captures_kernel(stream: int, kernel: int, configuration: tuple[int, ...], arguments: int) -> bool:
    return _added(stream, "launching a kernel", kernel_work(kernel, configuration, arguments))
