"""The searches and k-means over a sharded corpus. Queries travel in bounded rounds, and no row does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._op.declaration import Task
from ..._ops.search.retrieval import RANK_OF_ROWS
from ..._runtime.splitting import parts
from ..._runtime.tuning import TUNING
from .._binder.group import Group
from .._binder.over_ranks import GroupCall, OverRanks, run_pass
from .._interop import collectives
from .._interop.call import TorchCall
from .._interop.distributed import joined
from .._interop.roll_call import agree


class _Round(NamedTuple):
    """Some of each rank's queries."""

    group: "dist.ProcessGroup"
    own: slice
    counts: list[int]

    def of_all(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else joined(x[self.own], self.counts, self.group)


def _rounds(group: "dist.ProcessGroup", queries: Sequence[int], bytes_each: int) -> Iterator[_Round]:
    step = max(TUNING.search_travel_bytes // (len(queries) * bytes_each), 1)
    for first in range(0, max(queries), step):
        own = slice(first, first + step)
        yield _Round(group, own, [len(range(count)[own]) for count in queries])


def _padded(lists: Tensor | None, queries: Tensor, length: int) -> Tensor:
    """The ranks' lists of indices may differ in length, and in type."""
    padded = queries.new_full((len(queries), length), -1, dtype=torch.int64)
    if lists is not None:
        padded[:, : lists.shape[1]] = lists
    return padded


def _of_rows(query: Tensor, rows: Tensor, name: str) -> dict[str, Any]:
    return {"the width": query.shape[1], "the type of query": query.dtype, f"the type of {name}": rows.dtype}


class ShardedTopK(OverRanks):
    """Each rank searches its shard for all queries, and sends each query's results to its rank."""

    def forward(self, call: GroupCall) -> list[Tensor]:
        named = call.named
        query = named["query"]
        k = named["k"]
        same = _of_rows(query, named["corpus"], "corpus") | {
            name: named[name] for name in ("k", "metric", "match", "largest")
        }
        same["whether candidates is given"] = named["candidates"] is not None
        lengths = [0 if named[name] is None else named[name].shape[1] for name in ("exclude", "candidates")]
        bounded = any(
            named[name] is not None for name in ("min_score", "max_score", "min_scores", "max_scores")
        )
        own = [len(query), len(named["corpus"]), *lengths, bounded]
        queries, rows, *others = agree(TorchCall(self.op.name), call.group, query.device, same, own)
        excluded, candidates, any_bounded = map(max, others)
        first = sum(rows[: call.group.rank()])

        lists = {
            "exclude": _padded(named["exclude"], query, excluded) if excluded else None,
            "candidates": None
            if named["candidates"] is None
            else _padded(named["candidates"], query, candidates),
        }
        travelling = {
            "query": query,
            "query_ids": None if named["match"] == "all" else named["query_ids"].long(),
            "min_scores": self._bounds(call, "min_score", -math.inf) if any_bounded else None,
            "max_scores": self._bounds(call, "max_score", math.inf) if any_bounded else None,
        }
        scores, indices = self.empty_results(call)
        bytes_each = query.shape[1] * query.itemsize + 16 * (excluded + candidates) + 64 * k
        for each in _rounds(call.group, queries, bytes_each):
            arguments: dict[str, Any] = named | {"min_score": None, "max_score": None}
            arguments |= {name: each.of_all(x) for name, x in (travelling | lists).items()}
            arguments |= {name: arguments[name] - first for name in lists if arguments[name] is not None}
            found, places = run_pass(self.op, Task(save=True), arguments, None, None)
            found, places = (
                self._returned(x, each) for x in (found, places.where(places < 0, places + first))
            )
            # The ranks are in the order of their rows, so a stable sort gives a tie to the lower index.
            order = found.argsort(dim=1, descending=named["largest"], stable=True)[:, :k]
            scores[each.own] = found.gather(1, order)
            indices[each.own] = places.gather(1, order)
        return [scores, indices]

    def _bounds(self, call: GroupCall, name: str, none: float) -> Tensor:
        bounds = call.first.new_empty(len(call.first), dtype=torch.float64)
        bounds[:] = next(x for x in (call.named[f"{name}s"], call.named[name], none) if x is not None)
        return bounds

    def _returned(self, results: Tensor, each: _Round) -> Tensor:
        """From this rank's results for all queries, all ranks' for its own, side by side."""
        ranks = len(each.counts)
        own = each.counts[each.group.rank()]
        received = results.new_empty((ranks * own, results.shape[1]))
        collectives.run(
            "trade",
            received,
            results,
            each.group,
            output_split_sizes=[own] * ranks,
            input_split_sizes=each.counts,
        )
        return received.unflatten(0, (ranks, own)).transpose(0, 1).flatten(1)


class ShardedRanks(OverRanks):
    """Each answer's rank sends its row to all. They count the keys above it, and the counts are added."""

    def forward(self, call: GroupCall) -> list[Tensor]:
        named = call.named
        query, key, targets = named["query"], named["key"], named["targets"]
        same = _of_rows(query, key, "key") | {name: named[name] for name in ("metric", "ties")}
        own_answers = 1 if targets is None else math.prod(targets.shape[1:])
        queries, rows, answers = agree(
            TorchCall(self.op.name), call.group, query.device, same, [len(query), len(key), own_answers]
        )
        rank = call.group.rank()
        first = sum(rows[:rank])
        if targets is None:
            targets = torch.arange(first, first + len(query), device=query.device)
        targets = _padded(targets.reshape(len(query), own_answers), query, max(*answers, 1))
        ranks = torch.empty_like(targets)
        row_bytes = key.shape[1] * max(query.itemsize, key.itemsize)
        for each in _rounds(call.group, queries, row_bytes + 32 * targets.shape[1]):
            all_queries, all_targets = (
                joined(x[each.own], each.counts, call.group) for x in (query, targets)
            )
            counts = torch.empty_like(all_targets)
            most = TUNING.search_travel_bytes // max(2 * row_bytes * targets.shape[1], 1)
            for some in (slice(part.start, part.stop) for part in parts(range(len(counts)), most)):
                counts[some] = self._count(call, all_queries[some], all_targets[some] - first)
            dist.all_reduce(counts, group=call.group)
            ranks[each.own] = counts.split(each.counts)[rank]
        ranks = ranks.where((targets >= 0) & (targets < sum(rows)), sum(rows))
        return [ranks[:, :own_answers].reshape(self.empty_results(call)[0].shape).contiguous()]

    def _count(self, call: GroupCall, query: Tensor, targets: Tensor) -> Tensor:
        """The `targets` count from this rank's first key."""
        key = call.named["key"]
        places = targets.flatten()
        answers = key.new_zeros((len(places), key.shape[1]))
        if key.numel():
            owned = (places >= 0) & (places < len(key))
            torch.where(owned[:, None], key[places.where(owned, 0)], answers, out=answers)
        if answers.numel():  # as bytes, whose sum keeps every bit of the one row that is not 0
            dist.all_reduce(answers.view(torch.uint8), group=call.group)
        named = call.named | {"query": query, "targets": targets, "answers": answers}
        return run_pass(RANK_OF_ROWS, Task(), named, None, None)[0]


class ShardedKMeans(OverRanks):
    """Its plan adds up the ranks' sums and counts in each round."""

    def forward(self, call: GroupCall) -> list[Tensor]:
        named = call.named
        x = named["x"]
        same = {"the width": x.shape[1], "the centroids' type": self.empty_results(call)[0].dtype}
        same |= {name: named[name] for name in ("k", "iterations", "metric", "seed")}
        same["whether init is given"] = named["init"] is not None
        (rows,) = agree(TorchCall(self.op.name), call.group, x.device, same, [len(x)])
        return run_pass(
            self.op, Task(save=True, ranks=Group.with_rows(call.group, {"x": rows})), named, None, None
        )
