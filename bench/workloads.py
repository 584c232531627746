"""What a workload is, and those whose peers are in plain_torch and plain_cupy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import randn

from bench import plain_torch
from bench.names import BARE, CHUNKED, COMPILED, COPY, CUPY, EAGER, GRAM, PEERS, Target
from tests.table.blocks import vit_shapes

TINY = (136, 200)  # ragged, and more than one tile either way
TINY_WIDTH = 264  # rows that are too wide for the tile kernel stay so
TRIPLET = ("anchor", "positive", "negative")


@dataclass(frozen=True)
class Workload:
    name: str
    function: str  # its name in cupyops, cupyops.torch, plain_cupy and plain_torch
    arrays: Callable  # (rows, width) -> {argument: tensor or list}, of torch's default device and type
    size: tuple[int, int]
    targets: Sequence[Target]
    options: dict = field(default_factory=dict)
    wrt: tuple[str, ...] = ()  # a loss is timed with these gradients
    extra_peers: dict[str, Callable] = field(default_factory=dict)  # on tensors; they return gradients too
    types: tuple[str, ...] = ("bfloat16", "float32")
    tiny: tuple[int, int] = TINY
    series: str = ""  # workloads of one series are plotted against their rows
    precision: str | None = None  # passed to cupyops only
    autocast: bool = False  # a training step on tensors under bfloat16 autocast, timed by the wall clock
    plain: Callable | None = None  # its torch peer, if that is not in plain_torch; it then has none in CuPy
    writes: tuple[str, ...] = ("target",)  # if it works in place
    checked: int | None = None  # how many of its results are compared with the peer's; by default all


def dense(*names):
    return lambda rows, width: {name: randn(rows, width) for name in names}


def pairs(first, second):
    """Two views that agree in part, as during training."""
    return lambda rows, width: {first: (z := randn(rows, width)), second: z + 2 * randn(rows, width)}


def with_learnt(arrays, **scalars):
    """Adds parameters, which are float32 whatever the type of the embeddings."""
    return lambda *size: (
        arrays(*size) | {name: torch.tensor(value, dtype=torch.float32) for name, value in scalars.items()}
    )


def moco(rows, width):
    return {**pairs("query", "key")(min(rows // 2, 256), width), "negatives": randn(rows, width)}


def mined(rows, width):
    """Each key is the positive of two queries, and comes with seven hard negatives."""
    targets, key = torch.arange(rows) // 2, randn(rows // 2, width)
    queries = {"query": key[targets] + 2 * randn(rows, width), "targets": targets}
    return {**queries, "key": key, "negatives": key.repeat(7, 1) + 2 * randn(7 * len(key), width)}


def classes(rows, width):
    batch = min(rows // 2, 512)
    return {"z": randn(batch, width), "weight": randn(rows, width), "labels": torch.randint(rows, (batch,))}


def four_of_a_class(rows, width):
    labels = torch.arange(rows) // 4
    return {"z": randn(rows, width)[labels] + randn(rows, width), "labels": labels}


def labelled_pairs(rows, width):
    return {**dense("x1", "x2")(rows, width), "target": 2 * torch.randint(2, (rows,)) - 1}


def gate_and_up(rows, width):
    return dict(zip(("gate", "up"), randn(rows, 2 * width).chunk(2, 1), strict=True))


def vit_lists(**makers):
    return lambda count, width: {
        name: [make(shape) for shape in vit_shapes(width)[:count]] for name, make in makers.items()
    }


def nt_xent(rows, ratio=None, **more):
    return Workload(
        f"nt_xent-{rows}",
        "nt_xent_loss",
        pairs("z1", "z2"),
        (rows, 128),
        [Target(ratio, (*PEERS, CHUNKED))] if ratio else [],
        {"temperature": 0.5},
        ("z1", "z2"),
        {CHUNKED: plain_torch.nt_xent_in_chunks},
        **{"types": ("bfloat16",), "series": "NT-Xent", **more},
    )


def streaming(name, function, arrays, *targets, **options):
    return Workload(name, function, arrays, (65536, 4096), list(targets), options)


def add_workload(name, second, ratio):
    def arrays(rows, width):
        return {"x1": randn(rows, width), "x2": second(rows, width)}

    return streaming(name, "add", arrays, Target(ratio, (COPY,)))


def sum_workload(name, shape, axis):
    return streaming(name, "sum", lambda *size: {"x": randn(shape(*size))}, NEAR_COPY, axis=axis)


def row_losses(width):
    targets = [NEAR_COPY, Target(1.4, (COMPILED,))]
    return [
        Workload(f"{function.partition('_')[0]}-{width}", function, arrays, (262144, width), targets, wrt=wrt)
        for function, arrays, wrt in [
            ("triplet_margin_loss", dense(*TRIPLET), TRIPLET),
            ("cosine_embedding_loss", labelled_pairs, ("x1", "x2")),
            ("byol_loss", pairs("prediction", "target"), ("prediction",)),
        ]
    ]


def near_copy(floor_share=1.0):
    """`floor_share` is the floor over the least traffic of work that must read an array again."""
    return [Target(round(0.9 * floor_share, 2), (COPY,)), MATCH_EAGER]


NEAR_COPY, MATCH_EAGER = Target(0.95, (COPY,)), Target(1, (EAGER,))
BANDWIDTH_BOUND = Target(0.98, (COPY,)), Target(1, PEERS)

WORKLOADS = [
    nt_xent(16384, 2),
    nt_xent(4096, 1),
    nt_xent(256, 1),
    Workload(
        "moco",
        "info_nce_loss",
        moco,
        (65536, 128),
        [Target(3, (EAGER,))],
        {"temperature": 0.2, "in_batch_negatives": False},
        ("query",),
    ),
    Workload(
        "clip",
        "clip_loss",
        pairs("image", "text"),
        (32768, 768),
        [MATCH_EAGER, Target(10, (EAGER,), "peak_bytes")],
        {"logit_scale": 10.0},
        ("image", "text"),
    ),
    Workload(
        "barlow",
        "barlow_twins_loss",
        pairs("z1", "z2"),
        (2048, 8192),
        [Target(2, PEERS), Target(1, (GRAM,))],
        {"lambda_param": 5e-3},
        ("z1", "z2"),
        {GRAM: plain_torch.barlow_twins_gram},
    ),
    streaming("gelu", "gelu", dense("x"), *BANDWIDTH_BOUND, approximate="tanh"),
    streaming("swiglu", "swiglu", gate_and_up, *BANDWIDTH_BOUND),
    streaming("swiglu_backward", "swiglu_backward", dense("grad", "gate", "up"), *BANDWIDTH_BOUND),
    *row_losses(1024),
    Workload("softmax", "softmax", dense("x"), (16384, 4096), [NEAR_COPY]),
    Workload(
        "ema",
        "ema_update",
        vit_lists(target=randn, online=randn),
        (294, 1024),
        [NEAR_COPY, MATCH_EAGER],
        {"momentum": 0.9},
        tiny=(16, 40),
    ),
    add_workload("add-row", lambda rows, width: randn(width), 0.95),
    add_workload("add-column", lambda rows, width: randn(rows, 1), 0.95),
    add_workload("add-transposed", lambda rows, width: randn(width, rows).T, 0.85),
    sum_workload("sum-all", lambda rows, width: (rows, width), None),
    sum_workload("sum-rows", lambda rows, width: (rows, width), 1),
    sum_workload("sum-columns", lambda rows, width: (rows, width), 0),
    sum_workload("sum-middle", lambda rows, width: (8, rows // 8, width), 1),
    sum_workload("sum-triples", lambda rows, width: (rows * width // 3, 3), 1),
    Workload(
        "gather",
        "gather_rows",
        lambda rows, width: {"table": randn(rows, width), "indices": torch.randperm(rows)},
        (65536, 2560),
        [NEAR_COPY, MATCH_EAGER],
        {"check": False},
    ),
    Workload(
        "matmul",
        "matmul",
        lambda rows, width: {name: randn(rows, width, width) for name in "ab"},
        (64, 1024),
        [Target(0.97, (EAGER,))],
        tiny=(3, 40),
    ),
    *row_losses(128),
    streaming("add", "add", dense("x1", "x2"), *BANDWIDTH_BOUND),
    streaming("silu", "silu", dense("x"), *BANDWIDTH_BOUND),
    nt_xent(1024),
    nt_xent(16384, types=("float32",), series=""),
]
SMALL_CALL = Target(0.5, (CUPY,))

# Each loss as a training step calls it: function, inputs, options, and the inputs that get a gradient.
STEP_LOSSES = {
    "nt_xent": ("nt_xent_loss", pairs("z1", "z2"), {"temperature": 0.5}, ("z1", "z2")),
    "info_nce": ("info_nce_loss", pairs("query", "key"), {"temperature": 0.07}, ("query", "key")),
    "clip": (
        "clip_loss",
        with_learnt(pairs("image", "text"), logit_scale=10.0),
        {},
        ("image", "text", "logit_scale"),
    ),
    "siglip": (
        "siglip_loss",
        with_learnt(pairs("image", "text"), logit_scale=10.0, logit_bias=-10.0),
        {},
        ("image", "text", "logit_scale", "logit_bias"),
    ),
    "mined": (
        "info_nce_loss",
        mined,
        {"temperature": 0.05, "max_negative_gap": 0.1},
        ("query", "key", "negatives"),
    ),
    "arcface": ("margin_softmax_loss", classes, {}, ("z", "weight")),
    "multi_similarity": ("multi_similarity_loss", four_of_a_class, {}, ("z",)),
    "triplet": ("triplet_margin_loss", dense(*TRIPLET), {}, TRIPLET),
    "byol": ("byol_loss", pairs("prediction", "target"), {}, ("prediction",)),
}


def step(loss, size, targets, **more):
    function, arrays, options, wrt = STEP_LOSSES[loss]
    return Workload(f"{loss}-{size[0]}", function, arrays, size, targets, options, wrt, **more)


def host_step(loss, width, precision=None):
    workload = step(loss, (256, width), [Target(1 / 2.5, (BARE,))], types=("float32",), precision=precision)
    return replace(workload, name=f"{loss}-{precision}" if precision else loss)


def under_autocast(workload, precision="auto"):
    """As a training step. Embeddings are float32 there as a rule, so that type comes first."""
    changes = {"types": ("float32", "bfloat16"), "precision": precision, "autocast": True}
    return replace(workload, name=f"autocast-{workload.name}", **changes)


def autocast_step(loss, size, *targets):
    workload = step(loss, size, list(targets), tiny=(TINY[0], TINY_WIDTH))
    return under_autocast(workload, None if loss in ("triplet", "byol") else "auto")


def faster(ratio, *peers):
    return Target(ratio, peers, "wall_seconds")


def large_and_wide(memory_ratio):
    return faster(2, EAGER), faster(0.9, COMPILED), Target(memory_ratio, (EAGER,), "peak_bytes")


TWICE_EAGER = (faster(2, EAGER), faster(1, COMPILED))
NEVER_BEHIND = (faster(1, EAGER), faster(1, COMPILED))

# Small batches come first, because most users run them.
AUTOCAST_WORKLOADS = [
    autocast_step("nt_xent", (256, 128), faster(1, EAGER)),
    autocast_step("clip", (256, 512), faster(1, EAGER)),
    autocast_step("info_nce", (64, 384), faster(1, EAGER)),
    autocast_step("triplet", (512, 256), faster(1, EAGER)),
    autocast_step("byol", (512, 256), faster(1, EAGER)),
    autocast_step("nt_xent", (1024, 128), faster(1, EAGER)),
    autocast_step("info_nce", (1024, 768), faster(1, EAGER)),
    autocast_step("nt_xent", (4096, 128), faster(2, EAGER, COMPILED)),
    autocast_step("clip", (4096, 512), faster(2, EAGER)),
    autocast_step("nt_xent", (16384, 128), faster(2, EAGER, COMPILED)),
    autocast_step("info_nce", (16384, 1024), *large_and_wide(5)),
    autocast_step("siglip", (16384, 1152), *large_and_wide(5)),
    autocast_step("clip", (32768, 768), *large_and_wide(10)),
    autocast_step("arcface", (1_000_000, 512), *TWICE_EAGER),
]
METRIC_STEPS = [
    autocast_step("mined", (1024, 768), faster(1, EAGER)),
    autocast_step("multi_similarity", (1024, 512), faster(1, EAGER)),
]
HOST_WORKLOADS = [
    host_step("nt_xent", 128, "highest"),
    host_step("nt_xent", 128, "high"),
    host_step("clip", 512, "highest"),
    host_step("clip", 512, "high"),
    host_step("triplet", 128),
]
