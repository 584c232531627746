"""The scores and the winners, for as many documents at a time as a bounded workspace holds."""

from ..._runtime.dtypes import compute_type
from ..._runtime.layout import round_up
from ..._runtime.plan import Plan, View
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from ..matmul import Consumer, Kind, Matmul, Pass, fuses
from ..matmul.config import SLICE
from ..reduce import reduce
from .texts import Format, Texts, flat, staged
from .winners import ASSUMES, MAX_TOKENS


def record(
    plan: Plan,
    query: Texts,
    docs: Texts,
    precision: str,
    scores: View | None,
    winners: View | None,
    all_maxima: View | None = None,
) -> None:
    """`all_maxima` receives the scores' terms, and has the winners' shape: (documents, queries, tokens)."""
    queries, query_tokens, width = query.tokens.shape
    count, tokens, _ = docs.tokens.shape
    rows = queries * query_tokens
    form = Format.of(query.tokens, docs.tokens, precision)
    compute = compute_type(form.dtype)

    most_docs = min(
        TUNING.maxsim_chunk_bytes // (rows * compute.itemsize + form.staged_bytes(docs.tokens)),
        MAX_TOKENS // round_up(tokens, SLICE),
    )
    row_parts = parts(range(rows), rows)
    if not fuses(form.dtype, width, plan.hardware):  # a block of cuBLAS's holds at least one whole document
        most_rows = TUNING.maxsim_block_bytes // (tokens * compute.itemsize)
        row_parts = parts(range(rows), min(TUNING.maxsim_block_rows, most_rows))
        most_docs = min(most_docs, most_rows // row_parts.size)
    chunks = parts(range(count), most_docs)

    # A document starts a new slice, so short ones take narrower slices if that saves a fifth of the work.
    is_short = 5 * round_up(tokens, SLICE // 2) <= 4 * round_up(tokens, SLICE)
    kind = Kind.MAXSIM_SHORT if is_short else Kind.MAXSIM
    sizes = row_parts.size, chunks.size * tokens, width
    matmul = Matmul(plan, "forward", Pass(kind, *sizes, form.dtype, form.column_bytes))
    matmul.split(most=chunks.size, overhead=TUNING.maxsim_split_cost / tokens, step=tokens)
    consumer = Consumer(("maxsim/maxima.cuh",), "Maxima", (form.scaled, winners is not None), ASSUMES)

    all_rows = staged(plan, query, form)
    for chunk in plan.loop(chunks, unroll=chunks.period):
        columns = staged(plan, docs.part(chunk), form)
        maxima = all_maxima and all_maxima[chunk]
        if scores and not maxima:
            maxima = plan.empty((len(chunk), queries, query_tokens), compute)
        for own in map(all_rows.part, plan.loop(row_parts, unroll=row_parts.period)):
            fields = {
                "rows": len(own.place),
                "docs": len(chunk),
                "tokens": tokens,
                "docs_per_split": matmul.per_split(len(columns.place)) // tokens,
                "pairing": {"result_stride": rows},
            }
            results = (x and flat(x)[own.place] for x in (maxima, winners and winners[chunk]))
            arguments = own.scales, own.ids, columns.scales, columns.ids, *results
            matmul.record(consumer, own.rows, columns.rows, fields, arguments, segment=tokens)
        if scores and maxima:
            reduce(plan, "sum", maxima, (2,), scores.mT[chunk], tuned=True)
