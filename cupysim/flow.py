"""Orders basic blocks so that running the lowest program counter first reunites a divergent warp.

That needs each block after all that lead to it, and each loop in one piece with its exits after it.
The compiler's own order does not promise this, and a warp that stayed split would count every later
memory request twice.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .decode import Form


class Operation(NamedTuple):
    form: Form
    rows: list[int]
    line: int
    guard: int = 0  # the predicate's row, negative if negated
    immediate: int = 0
    space: str = "global"
    width: int = 0  # the instruction's `count`


@dataclass(eq=False)
class Block:
    """Operations, then an optional guarded branch to `target`, then `next` unless the threads have exited."""

    operations: list[Operation] = field(default_factory=list)
    target: "Block | None" = None
    next: "Block | None" = None

    @property
    def successors(self) -> list["Block"]:
        return [block for block in (self.target, self.next) if block]


def order_blocks(entry: Block) -> list[Block]:
    blocks = _reverse_postorder(entry)
    rank = {block: i for i, block in enumerate(blocks)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)

    # A block sorts by the headers of the loops around it, outermost first, and then by itself.
    headers: dict[Block, list[int]] = {block: [] for block in blocks}
    for header in blocks:
        loop, pending = set(), [header]
        while pending:
            for block in predecessors[pending.pop()]:
                if rank[block] > rank[header] and block not in loop:
                    loop.add(block)
                    pending.append(block)
                    headers[block].append(rank[header])
    return sorted(blocks, key=lambda block: [*headers[block], rank[block]])


def _reverse_postorder(entry: Block) -> list[Block]:
    finished, seen, path = [], {entry}, [entry]
    while path:
        unseen = next((block for block in path[-1].successors if block not in seen), None)
        if unseen:
            seen.add(unseen)
            path.append(unseen)
        else:
            finished.append(path.pop())
    return finished[::-1]
