"""Running a fresh Python process on the device that this one uses."""

import os
import subprocess
import sys
from pathlib import Path

import cupysim

ROOT = Path(__file__).parents[1]


def python(*arguments, simulate=None, check=True, **environment):
    """By default under the simulator if this process is."""
    simulator = ["-m", "cupysim"] if (cupysim.installed() if simulate is None else simulate) else []
    command = [sys.executable, *simulator, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
