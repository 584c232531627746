"""The programs of the graphs in this folder, which are what users hold: never write them again.

To add a release's graphs, add its functions here, and run this in a checkout of it, on the oldest torch:

    python -m cupysim PATH/TO/program.py release3
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist

import cupyops.torch as layer

FOLDER = Path(__file__).parent
WIDTH = 8
ACTIVATIONS = ("relu", "leaky_relu", "elu", "selu", "sigmoid", "silu", "softplus", "gelu")


def pair_losses(a, b, labels, temperature):
    return [
        layer.nt_xent_loss(a, b, temperature=temperature),
        layer.info_nce_loss(a, b, temperature=0.2, negatives=-b, key_ids=labels, reduction="none"),
        layer.clip_loss(a, b, 1 / temperature),
        layer.siglip_loss(a, b, 3.0, -temperature),
        layer.supcon_loss(a, labels, temperature=0.3, reduction="sum"),
    ]


def first_release(a, b, labels, temperature):
    return [
        *pair_losses(a, b, labels, temperature),
        *pair_losses(a.bfloat16(), b.bfloat16(), labels, temperature),
        *(getattr(layer, name)(a) for name in (*ACTIVATIONS, "softmax", "normalize")),
        layer.prelu(a, b[0]),
        layer.swiglu(a, b),
        layer.geglu(a, b, approximate="tanh"),
        layer.cosine_similarity(a, b),
        layer.cosine_embedding_loss(a, b, labels - 1, margin=-0.2),
        layer.triplet_margin_loss(a, b, -b, margin=2.0),
        layer.byol_loss(a, b),
        layer.barlow_twins_loss(a, b),
        layer.gather_rows(a, labels),
        layer.nt_xent_softmax(a[:4, :4].detach()),
        layer.cross_correlation(a.detach(), b.detach(), standardize=True),
        layer.random_mask((3, 5), 0.5, seed=7, offset=2),
        *layer.random_token_mask(2, 9, 0.5, seed=7),
    ]


def rounded_products(a, b, labels, temperature, precision):
    return [
        layer.nt_xent_loss(a, b, temperature=temperature, precision=precision),
        layer.info_nce_loss(a, b, targets=labels, max_negative_gap=0.4, precision=precision),
        layer.margin_softmax_loss(a, b, labels, scale=8.0, precision=precision),
        layer.multi_similarity_loss(a, labels, precision=precision),
        layer.batch_hard_triplet_loss(a, labels, precision=precision),
        layer.koleo_loss(a, precision=precision),
    ]


def second_release(a, b, labels, temperature):
    return [
        *first_release(a, b, labels, temperature),
        *rounded_products(a, b, labels, temperature, "highest"),
        *rounded_products(a, b, labels, temperature, "high"),
        layer.log_softmax(a),
        layer.logsumexp(a),
        layer.layer_norm(a, b[0], b[1]),
        layer.rms_norm(a, b[0]),
        layer.cross_entropy(a, labels, label_smoothing=0.1),
        layer.soft_cross_entropy(a, b, teacher_temperature=temperature, center=b[0]),
        layer.dino_loss(torch.stack([a, -a]), b[None], center=b[0]),
        layer.sinkhorn_center(a, temperature=temperature),
        layer.vicreg_loss(a, b),
        layer.sigreg_loss(a, b[:3].t()),
        layer.maxsim(a[None], b[None]),
        *layer.topk_similarity(a.detach(), b.detach(), 2),
        layer.positive_rank(a.detach(), b.detach()),
    ]


def first_writes(a, b, labels, temperature):
    average = a.clone()
    layer.ema_update(target=average, online=b, momentum=0.75)
    queue = a.new_zeros(4, WIDTH)
    layer.enqueue(queue, b[:3], 2)
    return [average, queue]


def second_writes(a, b, labels, temperature):
    queue = a.new_zeros(4, WIDTH)
    position = layer.enqueue(queue, b[:3], labels[2])
    return [*first_writes(a, b, labels, temperature), queue, position]


# By file. Only the examples for "training" required grad. "writes" were exported under no_grad, without which
# torch cannot load them.
def first_with_group(a, b, labels, temperature):
    group = {"group": dist.group.WORLD}
    return [
        layer.nt_xent_loss(a, b, temperature=temperature, **group),
        layer.info_nce_loss(a, b, temperature=0.2, negatives=-b, key_ids=labels, reduction="none", **group),
        layer.clip_loss(a, b, 1 / temperature, **group),
        layer.siglip_loss(a, b, 1 / temperature, -2.0, **group),
    ]


def second_with_group(a, b, labels, temperature):
    group = {"group": dist.group.WORLD}
    return [
        *first_with_group(a, b, labels, temperature),
        layer.info_nce_loss(a, b, negatives=-b, gather_negatives=True, **group),
        layer.supcon_loss(a, labels, temperature=temperature, **group),
        layer.vicreg_loss(a, b, **group),
        layer.sinkhorn_center(a.detach(), **group),
    ]


# For two ranks.
WITH_GROUP = {"release1_group_training": first_with_group, "release2_group_training": second_with_group}
PROGRAMS = {
    "release1_inference": first_release,
    "release1_training": first_release,
    "release1_writes": first_writes,
    "release2_inference": second_release,
    "release2_training": second_release,
    "release2_writes": second_writes,
}


def inputs(rows, requires_grad):
    """Host tensors: two views, labels, and a temperature."""
    generator = torch.Generator().manual_seed(rows)
    a, b = (torch.randn(rows, WIDTH, generator=generator, requires_grad=requires_grad) for _ in range(2))
    return a, b, torch.arange(rows) % 3, torch.tensor(0.4, requires_grad=requires_grad)


def export(name):
    class Program(torch.nn.Module):
        def forward(self, a, b, labels, temperature):
            return (PROGRAMS | WITH_GROUP)[name](a, b, labels, temperature)

    rows = {0: torch.export.Dim.DYNAMIC}
    example = inputs(9, requires_grad=name.endswith("training"))
    with torch.set_grad_enabled(not name.endswith("writes")):
        program = torch.export.export(Program(), example, dynamic_shapes=[rows] * 3 + [None])
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of the machine that exported
    torch.export.save(program, stored := io.BytesIO())
    with (
        zipfile.ZipFile(stored) as plain,
        zipfile.ZipFile(FOLDER / f"{name}.pt2", "x", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for member in plain.namelist():
            compressed.writestr(member, plain.read(member))


if __name__ == "__main__":
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    for name in PROGRAMS | WITH_GROUP:
        if name.startswith(sys.argv[1]):
            export(name)
