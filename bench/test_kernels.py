"""The command that counts launches and hot loops, and its reading of machine code."""

import re

import pytest

from bench import catalogue, kernels, launches, reckoning
from cupysim.card import MODELS
from tests import sass
from tests.process import python

H100 = MODELS["H100"]
BY_NAME = {workload.name: workload for workload in catalogue.ALL}

# A loop with a rare branch inside, another that is out of line, and the trap that ends every kernel.
LISTING = """
/*0000*/ S2R R0, SR_TID.X ;
.L_x_0:
/*0010*/ LDSM.16.M88.4 R4, [R2] ;
/*0020*/ HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
/*0030*/ @P0 BRA `(.L_x_1) ;
/*0040*/ STG.E.128 desc[UR4][R2.64], R8 ;
.L_x_1:
/*0050*/ BRA.DIV UR5, `(.L_x_3) ;
.L_x_2:
/*0060*/ MUFU.EX2 R8, R8 ;
/*0070*/ @!P1 BRA `(.L_x_0) ;
/*0080*/ EXIT ;
.L_x_3:
/*0090*/ WARPSYNC.ALL ;
/*00a0*/ BRA `(.L_x_2) ;
.L_x_4:
/*00b0*/ BRA `(.L_x_4);
"""


def test_a_loop_its_size_and_its_usual_path():
    flow = sass.Flow(sass.parse(LISTING))
    (loop,) = flow.loops
    assert flow.hot_loop is loop
    assert (loop.bytes, loop.flops) == (9 * 16, 2 * 16 * 8 * 16)
    assert sass.by_pipe(loop.path) == {"shared": 1, "tensor": 1, "mufu": 1, "branch": 3}
    assert reckoning.pipe_cycles(H100, loop.path) == {"shared": 4, "tensor": 1, "mufu": 2, "issue": 1.5}


@pytest.mark.parametrize(
    ("card", "registers", "shared_bytes", "threads", "expected"),
    [
        ("H100", 32, 0, 256, (8, 64, "threads")),
        ("H100", 33, 0, 256, (6, 48, "registers")),
        ("H100", 255, 0, 128, (2, 8, "registers")),
        ("H100", 200, 0, 96, (2, 6, "registers")),  # ten warps would fit, but not in quarters
        ("RTX4090", 64, 49 << 10, 128, (2, 8, "shared")),
        ("RTX4090", 64, (49 << 10) + 1, 128, (1, 4, "shared")),
        ("RTX3090", 16, 0, 32, (16, 16, "blocks")),
    ],
)
def test_occupancy(card, registers, shared_bytes, threads, expected):
    assert sass.occupancy(MODELS[card], registers, shared_bytes, threads) == expected


def test_waves():
    assert sass.waves(MODELS["A100"], sass.Occupancy(2, 8, "registers"), 256) == (2, 256 / 432)


def test_every_card_has_rates_and_many_spellings():
    assert reckoning.RATES.keys() == MODELS.keys()
    assert {kernels.card_named(text).name for text in ("rtx 4090", "RTX4090", "8.9")} == {"RTX4090"}


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("add", ["add"]),
        ("16-of-10M", ["topk-16-of-10M", "int8-16-of-10M"]),
        ("rms*both", ["rms_norm-4096-both"]),
    ],
)
def test_choosing_workloads(word, names):
    assert [workload.name for workload in kernels.chosen(catalogue.ALL, [word])] == names


def test_an_unknown_card_or_workload_is_named(capsys):
    with pytest.raises(SystemExit):
        kernels.main(["--card", "V100"])
    assert "unknown card 'V100': choose from T4, A100" in capsys.readouterr().err
    with pytest.raises(LookupError, match=r"no workload matches 'sinkhron'\. Did you mean sinkhorn"):
        kernels.chosen(catalogue.ALL, ["sinkhron"])


@pytest.mark.sim
def test_a_product_is_reckoned_at_its_flops():
    verdict = reckoning.reckon(H100, launches.record(BY_NAME["matmul"], "bfloat16"))
    assert (verdict.limit, verdict.distance) == ("products", 1)
    assert verdict.limit_cycles == pytest.approx(2 * 64 * 1024**3 / 4096 / 132)


@pytest.mark.sim
def test_a_corpus_may_be_larger_than_the_hosts_memory():
    recording = launches.record(BY_NAME["topk-1-of-10M"], "float32")
    assert recording.launches and recording.floor_bytes > 4 * 768 * 10**7


def test_the_command_shows_launches_loops_and_a_ranking():
    output = python("-m", "bench.kernels", "add-row", "nt_xent-16384", simulate=False).stdout
    assert "add-row, 65536 × 4096, bfloat16, H100: 1.00× the limit of its memory" in output
    assert re.search(r"LossSymmetric on Resident \S+ +tile ", output)
    ranking = output.partition("Furthest from their limit on the H100")[2]
    assert ranking.index(" nt_xent-16384 ") < ranking.index(" add-row ")
