"""What a stack's layers remember of the running rows: pages of keys and values, and recurrent states.

csrc/include/fusedlm/generation.h has a page's layout. All of it comes from torch's allocator.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm._engine.scheduler import NO_PAGE, PAGE_TOKENS, Group, Pool, Row, Segment

MOST_CHUNKS = 32  # FL_MAX_CHUNKS
_FEWEST_PAGES = 8  # in a chunk. With growth by a quarter, the chunks then hold a million tokens or more.


class Attends(NamedTuple):
    kv_heads: int
    dim: int
    window: int

    @property
    def page_elements(self) -> int:
        return 2 * self.kv_heads * PAGE_TOKENS * self.dim


class Recurs(NamedTuple):
    conv_shape: tuple[int, ...]  # of one row's state, in the model's dtype
    state_shape: tuple[int, ...]  # likewise, in float32


class Pages(Pool):
    """A pool with its memory, which grows by a chunk at a time."""

    def __init__(self, window: int, elements: int, like: Tensor) -> None:
        super().__init__(window, elements * like.element_size())
        self.elements, self.like, self.chunks = elements, like, list[Tensor]()

    @property
    def held(self) -> int:
        return sum(map(len, self.chunks))

    def allocate(self) -> bool:
        """Whether there is now memory for every page that has been handed out."""
        for pages in (max(self.size - self.held, self.held // 4, _FEWEST_PAGES), self.size - self.held):
            if self.size > self.held and len(self.chunks) < MOST_CHUNKS:
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._add_chunk(pages)
        return self.size <= self.held

    def _add_chunk(self, pages: int) -> None:
        self.chunks.append(self.like.new_empty(pages, self.elements))

    def places(self, groups: Sequence[Group]) -> list[tuple[Tensor, ...]]:
        """For the groups' prefixes, end to end: each chunk, some tokens, and their pages and slots in that chunk."""
        with torch.device("cpu"):
            positions = [torch.arange(len(group.prefix)) for group in groups]
            tables = [torch.tensor(group.pages[self, None], dtype=torch.int64) for group in groups]
        pages = torch.cat([table[at // PAGE_TOKENS] for table, at in zip(tables, positions, strict=True)])
        slots, found = torch.cat(positions) % PAGE_TOKENS, []
        for chunk in self.chunks:
            tokens = ((pages >= 0) & (pages < len(chunk))).nonzero()[:, 0]
            if len(tokens):
                found.append((chunk, *torch.stack((tokens, pages[tokens], slots[tokens])).to(chunk.device)))
            pages = pages - len(chunk)
        return found


class Cache:
    """Layers with a window share one pool, whose old pages are given back, and the others share another."""

    def __init__(self, mixers: Sequence[Attends | Recurs], like: Tensor) -> None:
        self.mixers, self.like, self.pools = mixers, like, list[Pages]()
        self.parts: dict[int, tuple[int, int]] = {}  # by layer: its pool, and its offset in a page
        attending = [(slot, mixer) for slot, mixer in enumerate(mixers) if isinstance(mixer, Attends)]
        for slides in (False, True):
            if layers := {slot: mixer for slot, mixer in attending if bool(mixer.window) == slides}:
                *offsets, end = itertools.accumulate((mixer.page_elements for mixer in layers.values()), initial=0)
                self.parts |= {slot: (len(self.pools), at) for slot, at in zip(layers, offsets, strict=True)}
                self.pools.append(Pages(max(mixer.window for mixer in layers.values()), end, like))
        self.states: dict[int, list[Tensor]] = {}  # by layer, each [2, rows, ...]: steps alternate between the two
        self.rows: list[Row] = []  # whose states those are
        self.latest = 0  # which of the two
        self.joined: dict[int, list[Sequence[Tensor]]] = {}  # by layer: the states after each prefill

    @property
    def row_bytes(self) -> int:
        recurring = (mixer for mixer in self.mixers if isinstance(mixer, Recurs))
        return sum(2 * (self.like.element_size() * math.prod(conv) + 4 * math.prod(state)) for conv, state in recurring)

    def release(self) -> None:
        self.states, self.rows, self.joined = {}, [], {}
        for pool in self.pools:
            pool.chunks.clear()

    def store(self, groups: Sequence[Group], layers: Iterable[Sequence[Tensor]]) -> None:
        """`layers` gives k and v as [tokens, kv_heads, dim], or both states for each group."""
        places = [pool.places(groups) for pool in self.pools]
        for slot, (mixer, made) in enumerate(zip(self.mixers, layers, strict=True)):
            if isinstance(mixer, Recurs):
                self.joined.setdefault(slot, []).append(made)
                continue
            pool, offset = self.parts[slot]
            for chunk, tokens, pages, slots in places[pool]:
                part = chunk.narrow(1, offset, mixer.page_elements).unflatten(1, (2, -1, PAGE_TOKENS, mixer.dim))
                for side, x in enumerate(made):
                    part[:, side].transpose(1, 2)[pages, slots] = x[tokens]

    def arrange(self, segment: Segment) -> None:
        """Puts the states in the segment's order. An empty prefix, which is never run, leaves zeros."""
        rows, stored = segment.rows, [group for group in segment.joining if group.prefix]
        earlier = {row: place for place, row in enumerate(self.rows)}
        joining = {row for group in segment.joining for row in group.rows}
        sources = earlier | {row: len(earlier) + place for place, group in enumerate(stored) for row in group.rows}
        zeros = len(earlier) + len(stored)
        chosen = [zeros if row in joining and len(row.prompt) + len(row.tokens) == 1 else sources[row] for row in rows]
        for slot, mixer in enumerate(self.mixers):
            if isinstance(mixer, Recurs):
                pieces: list[Any] = [[each[self.latest] for each in self.states.pop(slot)]] if earlier else []
                pieces += self.joined.pop(slot, [])
                self.states[slot] = self._chosen_states(mixer, pieces, chosen)
        self.rows, self.latest = rows, 0

    def _chosen_states(self, mixer: Recurs, pieces: list[Any], chosen: list[int]) -> list[Tensor]:
        index, states = torch.tensor(chosen, device=self.like.device), []
        for kind, (shape, dtype) in enumerate(zip(mixer, (self.like.dtype, torch.float32), strict=True)):
            every = torch.cat([*(piece[kind] for piece in pieces), self.like.new_zeros(1, *shape, dtype=dtype)])
            states.append(every.new_empty(2, len(chosen), *shape))
            torch.index_select(every, 0, index, out=states[-1][0])
        return states

    def describe(self, groups: Sequence[Group]) -> dict[str, Any]:
        """As `decoder_begin` takes it."""

        def integers(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.like.device)

        pools = []
        for pool in self.pools:
            table = [pages for group in groups for pages in group.table(pool)]
            cols = max(map(len, table))
            table = [pages + [NO_PAGE] * (cols - len(pages)) for pages in table]
            pools.append({"chunks": [{"data": chunk} for chunk in pool.chunks], "table": integers(table)})
        sizes = [len(group.rows) for group in groups]
        return {
            "pools": pools,
            "shared_lengths": integers([len(group.prefix) for group in groups for _ in group.rows]),
            "own_lengths": integers([group.position - len(group.prefix) for group in groups for _ in group.rows]),
            "groups": integers([0, *itertools.accumulate(sizes)]),
            "largest_group": max(sizes),
        }
