"""Collectives that complete as late as they may. gloo on the host ends early, which hides a missing wait."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

NAMES = (
    "all_gather_single all_gather_into_tensor reduce_scatter_single reduce_scatter_tensor all_to_all_single"
)


class Late:
    """Until the wait the result is all one-bits, and neither it nor the source may be written."""

    def __init__(self, log, run, result, source):
        self._log, self._run = log, run
        self._buffers = [x.view(torch.uint8) for x in (result, source)]
        self._buffers[0].fill_(255)
        self._before = [x.clone() for x in self._buffers]
        log.append(self)

    def wait(self):
        assert all(map(torch.equal, self._buffers, self._before)), "a buffer was written in flight"
        self._run()
        self._log.append("wait")


@contextmanager
def late_collectives():
    """Gives a log, with an entry for each start and each wait."""
    log = []

    def late(collective):
        def start(result, source, *, async_op=False, **options):
            def run():
                return collective(result, source, **options)

            return Late(log, run, result, source) if async_op else run()

        return start

    found = {name: late(getattr(dist, name)) for name in NAMES.split() if hasattr(dist, name)}
    with mock.patch.multiple(dist, **found):
        yield log
    assert 2 * log.count("wait") == len(log), "a collective was never waited for"
