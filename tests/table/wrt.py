"""The names that `value_and_grad` takes in `wrt`, as the API page gives them."""

import cupyops as ops
from tests.table.contrastive import LOSSES

# For each loss: the default, in its order, then the names that must be asked for.
WRT = {
    ops.cosine_similarity: (("x1", "x2"), ()),
    ops.cosine_embedding_loss: (("x1", "x2"), ()),
    ops.byol_loss: (("prediction",), ()),
    ops.triplet_margin_loss: (("anchor", "positive", "negative"), ()),
    ops.cross_entropy: (("logits",), ()),
    ops.soft_cross_entropy: (("student",), ()),
    ops.dino_loss: (("student",), ()),
    ops.barlow_twins_loss: (("z1", "z2"), ()),
    ops.maxsim: (("query", "docs"), ()),
    ops.splade_pool: (("hidden", "weight", "bias"), ()),
    ops.vicreg_loss: (("z1", "z2"), ()),
    ops.sigreg_loss: (("z",), ()),
    **{each.function: (each.gradients, each.on_request) for each in LOSSES},
    ops.batch_hard_triplet_loss: (("z",), ()),
    ops.koleo_loss: (("z",), ()),
}
