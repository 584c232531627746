"""What docs/modules.md says of the peers in unusual cases."""

import lightly.loss
import pytest
import torch
from pytorch_metric_learning import losses, reducers

from cupyops.torch import nn
from tests.peers.comparison import DEVICE, normal

LABELS = torch.tensor([0, 0, 1, 1, 2, 2], device=DEVICE)


def test_neither_supcon_hides_a_nan():
    z = normal(6, 8, seed=0)
    z[0] = torch.nan
    assert nn.SupConLoss()(z, LABELS).isnan() and losses.SupConLoss()(z, LABELS).isnan()


def test_multi_similarity_weights_each_row_by_its_class():
    z, weights = normal(6, 8, seed=0), torch.tensor([1.0, 2.0, 6.0], device=DEVICE)
    terms = losses.MultiSimilarityLoss(reducer=reducers.DoNothingReducer())(z, LABELS)["loss"]["losses"]
    own, theirs = (
        library.MultiSimilarityLoss(reducer=reducers.ClassWeightedReducer(weights))(z, LABELS)
        for library in (nn, losses)
    )
    torch.testing.assert_close(own, (terms.flatten() * weights[LABELS]).mean())
    torch.testing.assert_close(theirs, terms.mean() * weights.mean())


def test_barlow_twins_refuses_an_empty_batch():
    z = normal(0, 8, seed=0)
    assert lightly.loss.BarlowTwinsLoss()(z, z).shape == ()
    with pytest.raises(ValueError, match="at least two rows"):
        nn.BarlowTwinsLoss()(z, z)


@pytest.mark.parametrize(
    ("name", "sizes", "option"),
    [("ArcFaceLoss", (4, 8), "scale"), ("CosFaceLoss", (4, 8), "margin"), ("DINOLoss", (8,), "student_temp")],
)
def test_an_option_that_cannot_be_learnt_is_refused(name, sizes, option):
    with pytest.raises(TypeError, match=f"{option} must be a real number"):
        getattr(nn, name)(*sizes, **{option: torch.nn.Parameter(torch.tensor(0.5))})


def test_koleo_follows_nearly_collapsed_rows_under_autocast_if_highest():
    z = (normal(1, 16, seed=0) + 0.01 * normal(64, 16, seed=1)).requires_grad_()
    exact = z.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(lightly.loss.KoLeoLoss()(exact), exact)

    def error(precision):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = nn.KoLeoLoss(precision=precision)(z)
        return (torch.autograd.grad(loss, z)[0] - expected).norm() / expected.norm()

    assert error("highest") < 1e-3 and error("auto") > 0.1
