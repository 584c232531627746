"""SPLADE's pooling, as MaxSim with each word for a query of one token (kernels_cu/maxsim/splade.cu)."""

from typing import Any, NamedTuple

from ..._runtime import params
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import ceil_div
from ..._runtime.plan import Plan, View
from ..map import record_assign
from ..matmul import matrix, vector
from ..reduce import reduce
from . import backward, forward
from .texts import Texts, dense_mask
from .winners import ASSUMES, NO_TOKEN, THREADS


class State(NamedTuple):
    """All that the backward pass needs of the forward pass. Both are (texts, words)."""

    winners: View
    slopes: View


def pool(
    plan: Plan,
    hidden: Texts,
    weight: View,
    bias: View | None,
    precision: str,
    values: View | None,
    state: State | None,
) -> None:
    """The maxima pass through one of the results."""
    winners, slopes = state or (None, None)
    maxima = slopes or values
    assert maxima
    texts = Texts(hidden.tokens, dense_mask(plan, hidden.mask))
    if texts.tokens.size:
        words = Texts(_as_queries(weight), None)
        forward.record(plan, words, texts, precision, None, winners, maxima)
    else:  # rows without a width still have the bias
        record_assign(plan, maxima, 0)
        if winners:
            record_assign(plan, winners, NO_TOKEN)
    launch = _launch("splade_activate", maxima, tokens=texts.tokens.shape[1], bias=vector(bias))
    plan.launch(launch, maxima, bias, texts.mask, values, slopes, winners)


def gradients(plan: Plan, hidden: View, weight: View, state: State, grad: View, out: dict[str, View]) -> None:
    """Writes those that `out` has, by the names of the inputs."""
    dlogits = plan.empty(state.slopes.shape, state.slopes.dtype)
    plan.launch(_launch("splade_dlogits", dlogits, grad=matrix(grad)), grad, state.slopes, dlogits)
    if dbias := out.get("bias"):
        reduce(plan, "sum", dlogits, (0,), dbias, tuned=True)
    winners = state.winners.strided((*dlogits.shape, 1), (*state.winners.layout.byte_strides, 0))
    if (dweight := out.get("weight")) and dweight.size:
        backward.query_gradient(plan, winners, dlogits.mT, hidden, _as_queries(dweight))
    if (dhidden := out.get("hidden")) and dhidden.size:
        backward.docs_gradient(plan, winners, dlogits.mT, _as_queries(weight), dhidden)


def _as_queries(weight: View) -> View:
    words, width = weight.shape
    word_stride, item_stride = weight.layout.byte_strides
    return weight.strided((words, 1, width), (word_stride, word_stride, item_stride))


def _launch(name: str, result: View, **fields: Any) -> Launch:
    texts, words = result.shape
    runs = ceil_div(words, THREADS)
    kernel = Kernel(("maxsim/splade.cu",), template(name, result.dtype), assumes=ASSUMES)
    packed = params.pack(grid={"blocks": params.shape((texts, runs)), "words": words}, **fields)
    return Launch(kernel, texts * runs, THREADS, packed)
