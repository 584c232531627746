"""The forward pass where each query has its own documents (kernels_cu/maxsim/own_docs.cuh)."""

import math

from ..._runtime import params
from ..._runtime.blas import record_gemm
from ..._runtime.dtypes import compute_type
from ..._runtime.layout import ceil_div, round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from ..map import record_assign, record_copy
from ..matmul import Consumer, Kind, Matmul, Pass, fuses
from ..matmul.config import SLICE
from ..matmul.product import BLOCK_ALIGNMENT
from ..matmul.tiles import OWN_ROWS
from ..reduce import reduce
from . import forward
from .texts import Format, Texts, dense_mask, reshaped, staged
from .winners import ASSUMES, MAX_TOKENS


def record(
    plan: Plan, query: Texts, docs: Texts, precision: str, scores: View | None, winners: View | None
) -> None:
    """The scores are (queries, documents), and the winners (queries, documents, a query's tokens)."""
    queries, query_tokens, width = query.tokens.shape
    _, count, tokens, _ = docs.tokens.shape
    form = Format.of(query.tokens, docs.tokens, precision)
    compute = compute_type(form.dtype)
    chunks = parts(range(queries), _most_queries(plan, query.tokens, docs.tokens, form))
    if chunks.size == 1:  # one query's documents may be a whole corpus, which the plain pass cuts up
        for chunk in plan.loop(chunks, unroll=chunks.period):
            own_winners = winners and reshaped(winners[chunk], (count, 1, query_tokens))
            own_scores = scores and scores[chunk]
            forward.record(
                plan, query.part(chunk), docs.part(chunk.start), precision, own_scores, own_winners
            )
        return

    docs_per_block = count * min(_most_queries_in_a_tile(query_tokens), chunks.size)
    sizes = chunks.size * query_tokens, docs_per_block * tokens, width
    matmul = Matmul(plan, "forward", Pass(Kind.MAXSIM_OWN, *sizes, form.dtype, form.column_bytes))
    assert matmul.config.rows == OWN_ROWS
    matmul.split(most=docs_per_block, overhead=TUNING.maxsim_split_cost / tokens, step=tokens)
    consumer = Consumer(("maxsim/own_docs.cuh",), "OwnMaxima", (form.scaled, winners is not None), ASSUMES)
    for chunk in plan.loop(chunks, unroll=chunks.period):
        rows = staged(plan, query.part(chunk), form)
        columns = staged(plan, _in_one_list(plan, docs.part(chunk)), form)
        maxima = plan.empty((len(chunk), count, query_tokens), compute) if scores else None
        fields = {
            "rows": len(rows.place),
            "docs": len(chunk) * count,
            "tokens": tokens,
            "docs_per_split": ceil_div(docs_per_block, matmul.config.splits),
            "pairing": {"query_tokens": params.extent(query_tokens), "docs_per_query": count},
        }
        arguments = rows.scales, rows.ids, columns.scales, columns.ids, maxima, winners and winners[chunk]
        block = None if matmul.config.fused else _diagonal(plan, rows.rows, columns.rows, len(chunk))
        matmul.record(consumer, rows.rows, columns.rows, fields, arguments, segment=tokens, scores=block)
        if scores and maxima:
            reduce(plan, "sum", maxima, (2,), scores[chunk], tuned=True)


def _most_queries(plan: Plan, query: View, docs: View, form: Format) -> int:
    """That the workspace holds at a time, with their documents."""
    _, query_tokens, width = query.shape
    _, count, tokens, _ = docs.shape
    itemsize = compute_type(form.dtype).itemsize
    copied_bytes = 0 if _is_one_list(docs) else tokens * width * docs.dtype.itemsize
    doc_bytes = query_tokens * itemsize + form.staged_bytes(docs) + copied_bytes
    most = min(
        TUNING.maxsim_chunk_bytes // (count * doc_bytes + form.staged_bytes(query)),
        MAX_TOKENS // (count * round_up(tokens, SLICE)),
    )
    if fuses(form.dtype, width, plan.hardware):
        return most
    block_bytes = (query_tokens + 1) * round_up(count * tokens, BLOCK_ALIGNMENT) * itemsize
    return min(most, TUNING.maxsim_block_bytes // block_bytes)


def _most_queries_in_a_tile(query_tokens: int) -> int:
    latest_start = query_tokens - math.gcd(OWN_ROWS, query_tokens)  # of a tile, within a query
    return ceil_div(latest_start + OWN_ROWS, query_tokens)


def _is_one_list(docs: View) -> bool:
    """Whether one stride leads through the documents of all queries."""
    queries, count = docs.shape[:2]
    query_stride, doc_stride = docs.layout.byte_strides[:2]
    return queries == 1 or count == 1 or query_stride == count * doc_stride


def _in_one_list(plan: Plan, docs: Texts) -> Texts:
    x = docs.tokens if _is_one_list(docs.tokens) else record_copy(plan, docs.tokens, docs.tokens.dtype)
    queries, count, tokens, width = x.shape
    query_stride, doc_stride, *inner = x.layout.byte_strides
    x = x.strided((queries * count, tokens, width), (doc_stride if count > 1 else query_stride, *inner))
    mask = dense_mask(plan, docs.mask)
    return Texts(x, mask and reshaped(mask, x.shape[:2]))


def _diagonal(plan: Plan, rows: View, columns: View, queries: int) -> View:
    """The scores of all rows by all columns, but one batched GEMM makes only those within a query.

    The rows overlap in memory, so that the others take no room. They are read, and left out.
    """
    query_tokens = rows.shape[0] // queries
    own_columns = columns.shape[0] // queries
    compute = compute_type(rows.dtype)
    itemsize = compute.itemsize
    pitch = round_up(own_columns, BLOCK_ALIGNMENT)
    memory = plan.empty((queries, query_tokens * pitch + own_columns), compute)
    strides = memory.layout.byte_strides[0], pitch * itemsize, itemsize

    left = reshaped(rows, (queries, query_tokens, rows.shape[1]))
    right = reshaped(columns, (queries, own_columns, columns.shape[1]))
    record_gemm(plan, left, right.mT, memory.strided((queries, query_tokens, own_columns), strides))
    # The gaps after each query and each row are filled, so that no kernel reads unwritten memory.
    record_assign(plan, memory.mT[range(query_tokens * pitch, memory.shape[1])].mT, 0)
    if padding := pitch - own_columns:
        record_assign(
            plan, memory.strided((queries, query_tokens, padding), strides, own_columns * itemsize), 0
        )
    return memory.strided((rows.shape[0], columns.shape[0]), strides[1:])
