"""What the simulated devices report of their cards."""

import re

import pytest

from cupysim.card import MODELS, Card
from tests.process import ROOT, python

pytestmark = pytest.mark.sim

# Each column of the manual's table: its attribute, its property and its unit.
COLUMNS = [
    ("MultiProcessorCount", "multiProcessorCount", 1),
    ("L2CacheSize", "l2CacheSize", 1 << 20),
    ("MaxSharedMemoryPerMultiprocessor", "sharedMemPerMultiprocessor", 1 << 10),
    ("MaxSharedMemoryPerBlockOptin", "sharedMemPerBlockOptin", 1 << 10),
    ("MaxThreadsPerMultiProcessor", "maxThreadsPerMultiProcessor", 1),
    ("MaxBlocksPerMultiprocessor", "maxBlocksPerMultiProcessor", 1),
]
REPORT = """
import cupy
attributes = cupy.cuda.Device(1).attributes
print(cupy.cuda.runtime.getDeviceProperties(1)["multiProcessorCount"], attributes["MultiProcessorCount"])
print(attributes["L2CacheSize"] >> 20, attributes["MaxBlocksPerMultiprocessor"])
"""


@pytest.mark.parametrize("name", MODELS)
def test_each_capability_reports_the_manuals_card(name):
    manual = (ROOT / "docs" / "simulator.md").read_text(encoding="utf-8").replace(" ", "")
    major, minor, row = re.search(rf"^\|(\d+)\.(\d)\|{name}\|(.*)\|$", manual, re.MULTILINE).groups()
    card = Card(1, (int(major), int(minor)))
    for (attribute, field, unit), figure in zip(COLUMNS, row.split("|"), strict=True):
        assert card.attributes()[attribute] == card.properties()[field] == int(figure) * unit


@pytest.mark.extended
@pytest.mark.parametrize(("options", "count"), [([], 108), (["--multiprocessors", "7"], 7)])
def test_cupy_sees_the_count_that_the_command_asks_for(tmp_path, options, count):
    (tmp_path / "report.py").write_text(REPORT)
    result = python("--devices", "2", "--capability", "8.0", *options, tmp_path / "report.py")
    assert result.stdout == f"{count} {count}\n40 32\n"


@pytest.mark.parametrize("count", [0, -1, 2**31, 1.5, "108"])
def test_a_count_that_no_card_could_report_is_refused(count):
    with pytest.raises(ValueError, match="multiprocessors must be a positive 32-bit integer"):
        Card(1, (9, 0), count)
