"""The ring of earlier keys that serve as negatives."""

from .._engines.map import assign, copied
from .._runtime.call import Array, Call
from .._runtime.dtypes import NUMBERS_AND_BOOL
from .._runtime.memory import overlap


def enqueue(queue: Array, keys: Array, position: int) -> int:
    """Write the rows of `keys` into the ring `queue` from `position` on, and return the next position.

    The rows are cast to the queue's type, and wrap around its end. A 1-D queue can hold their ids.
    A loss reads its `negatives` again for its gradient, so enqueue after the backward pass.
    """
    call = Call("enqueue")
    ring, rows = call.writable("queue", queue, NUMBERS_AND_BOOL), call.array("keys", keys, NUMBERS_AND_BOOL)
    if ring.ndim == 0 or len(ring) == 0:
        raise ValueError(call.message("queue", "have at least one row", f"shape {ring.shape}"))
    if rows.ndim != ring.ndim or rows.shape[1:] != ring.shape[1:]:
        needed = f"be rows of shape {ring.shape[1:]}, like those of queue"
        raise ValueError(call.message("keys", needed, f"shape {rows.shape}"))
    if len(rows) > len(ring):
        raise ValueError(call.message("keys", f"have at most the {len(ring)} rows of queue", len(rows)))
    position = call.integer("position", position, 0, len(ring) - 1)

    with call:
        if overlap(rows, ring):
            rows = copied(rows)
        room = len(ring) - position
        assign(ring[position : position + len(rows)], rows[:room])
        if len(rows) > room:
            assign(ring[: len(rows) - room], rows[room:])
    return (position + len(rows)) % len(ring)
