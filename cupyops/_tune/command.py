"""The command itself. It launches no kernel, so it outlives any that is wrong, faults or hangs."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from .._engines.matmul.choice import mainloops_of
from .._runtime import profile, timing
from .._runtime.launch import hardware
from .._runtime.profile import Entry

MARK = "cupyops tune: "  # begins each of a child's messages, among whatever else it prints
STEP_SECONDS = 120  # most of a step is compiling a few kernels
_LINE_BYTES = 1 << 24
_CONSEQUENCES = {
    "cublas": "float32 products have no other path, so do not trust them",
    "captured cublas": "keep calls with a cuBLAS product out of CUDA graphs",
}


class Failure(NamedTuple):
    blames: str  # a mainloop or a candidate; empty if the fault lay in neither
    why: str


def child_command(device: int, job: dict[str, Any]) -> list[str]:
    card = hardware(device)
    simulator = [
        *("-m", "cupysim", "--devices", str(device + 1), "--multiprocessors", str(card.multiprocessors)),
        *("--capability", ".".join(map(str, card.capability))),
    ]
    module = ["-m", "cupyops._tune.child", json.dumps({"device": device, **job})]
    return [sys.executable, *(simulator if timing.is_simulated(device) else ()), *module]


async def run_child(
    command: list[str], hear: Callable[[dict[str, Any]], None], step_seconds: float
) -> Failure | None:
    """Passes on the child's messages. If it fails, the step that it was at takes the blame."""
    with tempfile.TemporaryDirectory() as folder:
        child = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {"CUPYOPS_PROFILE": os.path.join(folder, "none.json")},
            limit=_LINE_BYTES,
        )
        assert child.stdout
        step = {"step": "starting", "blames": ""}
        why = "its process died"
        try:
            while line := (await asyncio.wait_for(child.stdout.readline(), step_seconds)).decode(
                errors="replace"
            ):
                if not line.startswith(MARK):
                    why = f"its process died, after printing: {line.strip()}"
                    continue
                message = json.loads(line.removeprefix(MARK))
                if "ended" in message:
                    return None
                if "failed" in message:
                    why = message["failed"]
                    break
                step = message if "step" in message else step
                hear(message)
        except TimeoutError:
            why = f"no answer within {step_seconds:g} s"
        finally:
            # A process that is stuck in the driver may outlast even this, so it is not awaited for long.
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                child.kill()
                await asyncio.wait_for(child.wait(), 5)
    return Failure(step["blames"], f"{step['step']}: {why}")


class _Run:
    def __init__(self, device: int) -> None:
        self._device = device
        self.entry = Entry()
        self.failures: list[Failure] = []
        self.rows: list[list[Any]] = []

    def _refuse(self, failure: Failure) -> None:
        self.failures.append(failure)
        if failure.blames:
            self.entry = self.entry.updated(Entry(refused=(failure.blames,)))

    async def check(self) -> None:
        """The children compile side by side. One that found no room on the card tries again alone."""
        cores = asyncio.Semaphore(max(os.cpu_count() or 1, 2))

        async def check_one(path: str) -> Failure | None:
            def hear(message: dict[str, Any]) -> None:
                print(f"checking {path}: {message['step']}", flush=True)

            async with cores:
                return await run_child(child_command(self._device, {"check": path}), hear, STEP_SECONDS)

        paths = [*mainloops_of(hardware(self._device)), "stream", "captured cublas"]
        for path, failure in zip(paths, await asyncio.gather(*map(check_one, paths)), strict=True):
            if failure := await check_one(path) if failure and not failure.blames else failure:
                self._refuse(failure)
            else:
                self.entry = self.entry.updated(Entry(passed=(path,)))

    async def time(self) -> None:
        """After a failure a new child takes that workload again, without the candidate, or else goes on."""
        begun: list[str] = []

        def hear(message: dict[str, Any]) -> None:
            if "begins" in message:
                begun.append(message["begins"])
            elif "step" in message:
                print(f"timing {message['step']}", flush=True)
            elif "refused" in message:
                self._refuse(Failure(message["refused"], message["why"]))
            else:
                self.entry = self.entry.updated(Entry.parse(message["news"]))
                self.rows.append(message["row"])

        while True:
            before = len(begun)
            job = {"entry": self.entry._asdict(), "done": begun}
            if not (failure := await run_child(child_command(self._device, job), hear, STEP_SECONDS)):
                return
            is_new = failure.blames and failure.blames not in self.entry.refused
            self._refuse(failure)
            if len(begun) == before:  # it could not even start
                return
            if is_new:
                begun.pop()


def tune(device: int, quick: bool) -> int:
    """Gives the exit status."""
    print(f"device {device}: {profile.card_key(device)}", flush=True)
    run = _Run(device)
    asyncio.run(run.check())
    saved = profile.save(device, run.entry)
    if not quick and not timing.can_time(device):
        print("This is the simulator, so the mainloops were checked and nothing is timed.")
    elif not quick:
        asyncio.run(run.time())
        saved = profile.save(device, run.entry, replace=True)
        print(f"\n{'':34}{'default, ms':>12}{'best, ms':>12}  winner")
        for name, default, best, winner in run.rows:
            print(f"{name:34}{1e3 * default:12.3f}{1e3 * best:12.3f}  {winner}")

    print(f"\npassed: {', '.join(sorted(run.entry.passed)) or 'nothing'}")
    for name, why in sorted(run.failures):
        consequence = _CONSEQUENCES.get(name, "it will not be used")
        print(f"REFUSED: {name} ({why}); {consequence}" if name else f"FAILED: {why}")
    print(f"{'saved in' if saved else 'NOT SAVED in'} {profile.path()}")
    return int(bool(run.failures) or not saved)
