"""The Pairs kernels through the real compiler: every architecture, tensor cores, and no spills."""

import pytest

from tests.contrastive.cases import ALL_FORMS, make, on
from tests.selection import cross
from tests.support import FLOATS, bfloat16, float16, float32
from tests.toolchain import ARCHITECTURES, SPILL_FREE, is_fused, launched_kernels, machine_code, sound_code

pytestmark = pytest.mark.extended


def kernels_of(form, dtype, width, path, parameter_gradients=True):
    case = make(form, 8, width, dtype)
    with on(path), launched_kernels() as kernels:
        case.run(case.differentiable if parameter_gradients else case.embeddings)
    return kernels


@pytest.mark.parametrize(
    ("form", "dtype", "architecture"),
    cross(
        ALL_FORMS,
        FLOATS,
        ARCHITECTURES,
        usual=[("clip", bfloat16, 75), ("nt_xent", float32, 90)],
        essential=(ALL_FORMS, [bfloat16], SPILL_FREE),
    ),
)
def test_the_cublas_path_and_what_both_share(form, dtype, architecture):
    for kernel in kernels_of(form, dtype, 72, "blocks"):
        sound_code(kernel, architecture)


@pytest.mark.parametrize(
    ("form", "dtype", "width", "architecture"),
    cross(
        [form for form in ALL_FORMS if form != "moco"],  # which has info_nce's kernels
        (float16, bfloat16),
        (64, 128, 192, 256),
        ARCHITECTURES[1:],
        usual=[("nt_xent", bfloat16, 128, architecture) for architecture in (80, 90, 120)],
        essential=(ALL_FORMS, [bfloat16], [128], SPILL_FREE),
    ),
)
def test_the_tensor_core_path(form, dtype, width, architecture):
    for kernel in kernels_of(form, dtype, width, "tiles") + kernels_of(form, dtype, width, "tiles", False):
        if is_fused(kernel):
            sound_code(kernel, architecture)


@pytest.mark.parametrize("architecture", SPILL_FREE)
def test_nt_xent_spends_few_instructions_on_a_logit(architecture):
    """From a tile's first mma to its end, with the masking that few tiles run left out."""
    forward, backward = (k for k in kernels_of("nt_xent", bfloat16, 128, "tiles", False) if is_fused(k))
    for kernel, logits, exponentials, budget in ((forward, 64, 1.1, 9), (backward, 48, 2, 16)):
        path = [each.stem for each in machine_code(kernel, architecture).flow.hot_loop.path]
        assert len(path) - path.index("HMMA") <= budget * logits
        assert path.count("MUFU") <= exponentials * logits


@pytest.mark.parametrize("architecture", SPILL_FREE)
def test_one_way_through_the_backward_loop_takes_one_exponential_a_logit(architecture):
    """The other takes two, for rows whose maxima are too far apart to share one."""
    kernels = kernels_of("nt_xent", bfloat16, 128, "tiles", False)
    loop = machine_code(
        next(k for k in kernels if "LossBackward" in k.expression), architecture
    ).flow.hot_loop
    usual, both = (sum(each.stem == "MUFU" for each in part) for part in (loop.path, loop.instructions))
    assert (usual, both) == (48, 3 * 48)
