"""The gradients, gathered from the inputs where they lie (kernels_cu/maxsim/backward.cu and lists.cu)."""

import math
from typing import Any

from ..._runtime import params
from ..._runtime.launch import Kernel, Launch, template
from ..._runtime.layout import PACK_BYTES, WARP, Shape, Team, ceil_div, ceil_log2, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from ..reduce import reduce
from .texts import reshaped
from .winners import ASSUMES, THREADS, TOKEN_TYPE


def query_gradient(plan: Plan, winners: View, grad: View, docs: View, out: View) -> None:
    """`docs` with four axes are each query's own."""
    count, _, width = docs.shape[-3:]
    rows = math.prod(out.shape[:2])
    items = _pack_items(docs, PACK_BYTES // max(docs.dtype.itemsize, out.dtype.itemsize))
    spacing_bits = ceil_log2(min(width // items, WARP))
    team = Team(ceil_log2(min(ceil_div(count, 4), THREADS >> spacing_bits)), spacing_bits)
    # Splits keep a thread's sum short. With `width` documents each, their sums are as many as the winners.
    per_split = max(team.size * TUNING.maxsim_docs_per_thread, width)
    splits = ceil_div(count, per_split)
    sums = out if splits == 1 else plan.empty((splits, *out.shape), grad.dtype)
    teams = (splits, rows, width // items)
    fields = _fields(team, teams, out.shape[:2], count, per_split, docs, grad)
    own = _own_fields(docs, count, 0) if docs.ndim == 4 else {}
    _launch(plan, "maxsim_query_gradient", items, teams, fields, own, [winners], grad, docs, sums)
    if splits > 1:
        reduce(plan, "sum", sums, (0,), out, tuned=True)


def docs_gradient(plan: Plan, winners: View, grad: View, query: View, out: View) -> None:
    """An `out` with four axes is for each query's own documents."""
    is_own = out.ndim == 4
    *counts, tokens, width = out.shape
    count = math.prod(counts)
    if is_own:  # each document has one query
        out = reshaped(out, (count, tokens, width))
        winners = reshaped(winners, (count, 1, query.shape[1]))
    items = _pack_items(query, 4)  # so that a warp spans the usual width of 128
    warp = Team(ceil_log2(WARP))
    doc_bytes = (math.prod(winners.shape[1:]) + tokens) * TOKEN_TYPE.itemsize
    chunks = parts(range(count), TUNING.maxsim_chunk_bytes // doc_bytes)
    for chunk in plan.loop(chunks, unroll=chunks.period):
        lists = _list_rows(plan, winners[chunk], tokens)
        warps = (len(chunk), tokens, ceil_div(width, WARP * items))
        weights = grad if is_own else grad.mT[chunk].mT
        fields = _fields(warp, warps, winners.shape[1:], len(chunk), 0, query, weights)
        own = _own_fields(query, counts[1], chunk.start) if is_own else {}
        _launch(plan, "maxsim_docs_gradient", items, warps, fields, own, lists, weights, query, out[chunk])


def _list_rows(plan: Plan, winners: View, tokens: int) -> list[View]:
    """Each document's rows, sorted by their winners, and where each token's rows end."""
    count = winners.shape[0]
    rows = math.prod(winners.shape[1:])
    segment_bytes = tokens * TOKEN_TYPE.itemsize
    in_shared = min(TUNING.maxsim_cursor_bytes // segment_bytes, THREADS // WARP, ceil_div(rows, WARP))
    segments = max(in_shared, 1)
    packed = params.pack(
        rows=rows, tokens=tokens, segments=segments, rows_per_segment=round_up(ceil_div(rows, segments), WARP)
    )
    kernel = Kernel(("maxsim/lists.cu",), template("maxsim_list_rows", in_shared > 0), assumes=ASSUMES)
    results = [plan.empty(winners.shape, TOKEN_TYPE), plan.empty((count, tokens), TOKEN_TYPE)]
    plan.launch(Launch(kernel, count, THREADS, packed, in_shared * segment_bytes), winners, *results)
    return results


def _pack_items(x: View, items: int) -> int:
    """`items` if every token of x is made of such packs, and else 1."""
    *steps, last = x.layout.strides(x.shape)
    return items if last == 1 and x.shape[-1] % items == 0 and x.layout.packs_align(items, steps) else 1


def _fields(
    team: Team, teams: Shape, rows: Shape, docs: int, docs_per_split: int, source: View, grad: View
) -> dict[str, Any]:
    """MaxSimGradientParams. The `rows` are (queries, tokens)."""
    return {
        "team": team,
        "teams": params.shape(teams),
        "query_tokens": params.extent(rows[1]),
        "rows": math.prod(rows),
        "docs": docs,
        "width": source.shape[-1],
        "docs_per_split": docs_per_split,
        "source": params.strides(source.layout.strides(source.shape)[-3:]),
        "grad": params.strides(grad.layout.strides(grad.shape)),
    }


def _own_fields(source: View, docs_per_query: int, first_doc: int) -> dict[str, Any]:
    """What OwnGradientParams adds."""
    return {
        "docs_per_query": params.extent(docs_per_query),
        "first_doc": first_doc,
        "query_stride": source.layout.strides(source.shape)[0],
    }


def _launch(
    plan: Plan,
    name: str,
    items: int,
    teams: Shape,
    fields: dict[str, Any],
    own: dict[str, Any],
    indices: list[View],
    grad: View,
    source: View,
    out: View,
) -> None:
    team: Team = fields["team"]
    expression = template(name, source.dtype, grad.dtype, out.dtype, items, bool(own))
    kernel = Kernel(("maxsim/backward.cu",), expression, assumes=ASSUMES)
    blocks = ceil_div(math.prod(teams) * team.size, THREADS)
    shared_bytes = team.shared_bytes(THREADS, items * grad.dtype.itemsize)
    launch = Launch(kernel, blocks, THREADS, params.pack(**fields, **own), shared_bytes)
    plan.launch(launch, *indices, grad, source, out)
