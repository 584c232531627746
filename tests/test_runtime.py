"""Plans, kernel parameters, and the direction of imports."""

import ast

import cupy
import numpy as np
import pytest

import cupyops as ops
from cupyops._op import declaration
from cupyops._runtime import params, tuning
from cupyops._runtime.launch import Kernel, Launch
from cupyops._runtime.plan import Plan, PlanCache
from tests.process import ROOT, python
from tests.support import device, float32, host

PROBE = Kernel(
    ("common/indexing.cuh",),
    "probe",
    appendix="struct P { i64 length; Strides<2> strides[2]; };"
    "__global__ void probe(P p, i64* y) { *y = p.length + p.strides[1].of[0]; }",
)
STRIDES = [params.strides([1, 2]), params.strides([30, 4])]


def probed(kernel=PROBE, **fields):
    result = cupy.ndarray((), np.int64)
    Launch(kernel, 1, 1, params.pack(**fields))(result)
    return host(result)


def test_params_arrive_by_name():
    assert probed(length=-500, strides=STRIDES) == -470


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"length": 1, "strides": STRIDES[:1]}, r"assumes sizeof\(HostParams\) == 24"),
        ({"length": 1, "strides": STRIDES, "extra": 0}, r"assumes sizeof\(HostParams\) == 48"),
        ({"strides": STRIDES, "length": 1}, r"assumes __INTADDR__\(&\(\(HostParams\*\)0\)->length\) == 32"),
        ({"size": 1, "strides": STRIDES}, 'has no member "size"'),
    ],
    ids=["short", "long", "swapped", "misnamed"],
)
def test_params_that_differ_from_the_struct_do_not_compile(fields, complaint):
    with pytest.raises(cupy.cuda.compiler.CompileException, match=complaint):
        probed(**fields)


def test_nor_does_a_wrong_assumption():
    with pytest.raises(cupy.cuda.compiler.CompileException, match=r"assumes sizeof\(Extent\) == 16"):
        probed(PROBE._replace(assumes=("sizeof(Extent) == 16",)), length=1, strides=STRIDES)


def test_temporaries_share_memory_only_if_they_are_never_in_use_together():
    rng = np.random.default_rng(0)
    for _ in range(50):
        plan, steps = Plan(0), []
        views = [plan.empty((int(n),), float32) for n in rng.integers(1, 500, 8)]
        uses = [rng.choice(8, 2, replace=False) for _ in range(6)]
        for pair in uses:
            plan.add(lambda *addresses, steps=steps: steps.append(addresses), *(views[i] for i in pair))
        plan.finish().run([0])
        starts = {
            i: address
            for pair, step in zip(uses, steps, strict=True)
            for i, address in zip(pair, step, strict=True)
        }
        for step in range(6):
            live = set(np.ravel(uses[: step + 1])) & set(np.ravel(uses[step:]))
            edges = np.ravel(sorted((starts[i], starts[i] + 4 * views[i].size) for i in live))
            assert (np.diff([0, *edges, *plan.workspaces]) >= 0).all() and not (edges[::2] % 256).any()

    plan = Plan(0)
    for _ in range(3):
        plan.add(print, plan.empty((100,), float32))
    plan.empty((1000,), float32)  # which no step uses
    assert plan.finish().workspaces == [400]


def test_the_cache_is_bounded_by_steps_and_drops_the_oldest():
    with tuning.override(cached_steps=100):
        cache = PlanCache()
        for key in range(10):
            cache.add(key, [None] * 29)
        assert [key for key in range(10) if cache.get(key)] == [7, 8, 9]
        assert cache.add("huge", [None] * 500) is cache.get("huge")


def test_a_float_on_a_schedule_needs_no_new_plan(monkeypatch):
    x = device(np.eye(4))
    ops.nt_xent_loss(x, x, temperature=1.0)
    monkeypatch.delattr(declaration, "Plan")
    assert host(ops.nt_xent_loss(x, x, temperature=0.5)) == pytest.approx(np.log1p(6 * np.exp(-2)))


@pytest.mark.extended
def test_kernels_compile_where_the_locale_is_not_utf_8(tmp_path):
    (tmp_path / "loss.py").write_text(
        "import cupy, cupyops; x = cupy.eye(2); print(cupyops.barlow_twins_loss(x, x) < 1)"
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert python(tmp_path / "loss.py", CUPY_CACHE_DIR=str(tmp_path), **ascii_locale).stdout == "True\n"


LAYERS = ["_runtime", "_engines", "_op", "_ops", "torch"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed = {f"cupyops.{each}" for each in LAYERS[: LAYERS.index(layer) + 1]}
    files = list((ROOT / "cupyops" / layer).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                package = file.relative_to(ROOT).parts[: -node.level] if node.level else ()
                names = [
                    [*package, *filter(None, (node.module or "").split(".")), x.name] for x in node.names
                ]
            else:
                names = [x.name.split(".") for x in node.names] if isinstance(node, ast.Import) else []
            for name in names:
                assert name[0] != "cupysim" and (name[0] != "torch" or layer == "torch"), file
                assert name[0] != "cupyops" or ".".join(name[:2]) in allowed, (file, name)
