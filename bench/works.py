"""The works that have a speed target, the most important first."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import randn

from bench import plain_torch
from bench.names import BY_ROWS, CHUNKED, COMPILED, COPY, CUPY, EAGER, PEERS, Target
from tests.table.blocks import vit_shapes

TINY = (136, 200)  # ragged, and more than one tile either way


@dataclass(frozen=True)
class Work:
    name: str
    function: str  # its name in cupyops, cupyops.torch, plain_cupy and plain_torch
    arrays: Callable  # (rows, width) -> {argument: tensor or list}, of torch's default device and type
    size: tuple[int, int]
    targets: list[Target]
    options: dict = field(default_factory=dict)
    wrt: tuple[str, ...] = ()  # a loss is timed with these gradients
    more_peers: dict[str, Callable] = field(default_factory=dict)  # on tensors; each gives its own gradients
    types: tuple[str, ...] = ("bfloat16", "float32")
    tiny: tuple[int, int] = TINY
    tensor_cores: bool = False  # in bfloat16, so that the cuBLAS path is a contender too
    series: str = ""  # works of one series are plotted against their rows


def dense(*names):
    return lambda rows, width: {name: randn(rows, width) for name in names}


def pairs(first, second):
    """Two views that agree in part, as during training."""
    return lambda rows, width: {first: (z := randn(rows, width)), second: z + 2 * randn(rows, width)}


def moco(rows, width):
    return {**pairs("query", "key")(min(rows // 2, 256), width), "negatives": randn(rows, width)}


def labelled(rows, width):
    return {**dense("x1", "x2")(rows, width), "target": 2 * torch.randint(2, (rows,)) - 1}


def halves(rows, width):
    return dict(zip(("gate", "up"), randn(rows, 2 * width).chunk(2, 1), strict=True))


def model(count, width):
    return {name: [randn(shape) for shape in vit_shapes(width)[:count]] for name in ("target", "online")}


def nt_xent(rows, ratio=None, **more):
    return Work(
        f"nt_xent-{rows}",
        "nt_xent_loss",
        pairs("z1", "z2"),
        (rows, 128),
        [Target(ratio, (*PEERS, CHUNKED))] if ratio else [],
        {"temperature": 0.5},
        ("z1", "z2"),
        {CHUNKED: plain_torch.nt_xent_in_chunks},
        **{"types": ("bfloat16",), "tensor_cores": True, "series": "NT-Xent", **more},
    )


def streaming(name, function, arrays, *targets, **options):
    return Work(name, function, arrays, (65536, 4096), list(targets), options)


def added(name, second, ratio):
    def arrays(rows, width):
        return {"x1": randn(rows, width), "x2": second(rows, width)}

    return streaming(name, "add", arrays, Target(ratio, (COPY,)))


def summed(name, shape, axis):
    return streaming(name, "sum", lambda *size: {"x": randn(shape(*size))}, NEAR_COPY, axis=axis)


def row_losses(width):
    triplet = ("anchor", "positive", "negative")
    targets = [NEAR_COPY, Target(1.4, (COMPILED,))]
    return [
        Work(f"{function.partition('_')[0]}-{width}", function, arrays, (262144, width), targets, wrt=wrt)
        for function, arrays, wrt in [
            ("triplet_margin_loss", dense(*triplet), triplet),
            ("cosine_embedding_loss", labelled, ("x1", "x2")),
            ("byol_loss", pairs("prediction", "target"), ("prediction",)),
        ]
    ]


NEAR_COPY, LIKE_EAGER = Target(0.95, (COPY,)), Target(1, (EAGER,))
AT_THE_LIMIT = Target(0.98, (COPY,)), Target(1, PEERS)

WORKS = [
    nt_xent(16384, 2),
    nt_xent(4096, 1),
    nt_xent(256, 1),
    Work(
        "moco",
        "info_nce_loss",
        moco,
        (65536, 128),
        [Target(3, (EAGER,))],
        {"temperature": 0.2, "in_batch_negatives": False},
        ("query",),
        tensor_cores=True,
    ),
    Work(
        "clip",
        "clip_loss",
        pairs("image", "text"),
        (32768, 768),
        [LIKE_EAGER, Target(10, (EAGER,), "peak_bytes")],
        {"logit_scale": 10.0},
        ("image", "text"),
    ),
    Work(
        "barlow",
        "barlow_twins_loss",
        pairs("z1", "z2"),
        (2048, 8192),
        [Target(2, PEERS), Target(1, (BY_ROWS,))],
        {"lambda_param": 5e-3},
        ("z1", "z2"),
        {BY_ROWS: plain_torch.barlow_twins_by_rows},
    ),
    streaming("gelu", "gelu", dense("x"), *AT_THE_LIMIT, approximate="tanh"),
    streaming("swiglu", "swiglu", halves, *AT_THE_LIMIT),
    streaming("swiglu_backward", "swiglu_backward", dense("grad", "gate", "up"), *AT_THE_LIMIT),
    *row_losses(1024),
    Work("softmax", "softmax", dense("x"), (16384, 4096), [NEAR_COPY]),
    Work("ema", "ema_update", model, (294, 1024), [NEAR_COPY, LIKE_EAGER], {"momentum": 0.9}, tiny=(16, 40)),
    added("add-row", lambda rows, width: randn(width), 0.95),
    added("add-column", lambda rows, width: randn(rows, 1), 0.95),
    added("add-transposed", lambda rows, width: randn(width, rows).T, 0.85),
    summed("sum-all", lambda rows, width: (rows, width), None),
    summed("sum-rows", lambda rows, width: (rows, width), 1),
    summed("sum-columns", lambda rows, width: (rows, width), 0),
    summed("sum-middle", lambda rows, width: (8, rows // 8, width), 1),
    summed("sum-triples", lambda rows, width: (rows * width // 3, 3), 1),
    Work(
        "gather",
        "gather_rows",
        lambda rows, width: {"table": randn(rows, width), "indices": torch.randperm(rows)},
        (65536, 2560),
        [NEAR_COPY, LIKE_EAGER],
        {"check": False},
    ),
    Work(
        "matmul",
        "matmul",
        lambda rows, width: {name: randn(rows, width, width) for name in "ab"},
        (64, 1024),
        [Target(0.97, (EAGER,))],
        tiny=(3, 40),
    ),
    *row_losses(128),
    streaming("add", "add", dense("x1", "x2"), *AT_THE_LIMIT),
    streaming("silu", "silu", dense("x"), *AT_THE_LIMIT),
    nt_xent(1024),
    nt_xent(16384, types=("float32",), series=""),
]
SMALL_CALL = Target(0.5, (CUPY,))
