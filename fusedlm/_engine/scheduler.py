"""Which rows run together, and which pages of the KV cache they have. It holds no tensors.

Rows run in segments of steps. Between two, finished rows leave, waiting ones join, and each gets its next pages.
A row's last token is never cached: it is the input of its next step.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PAGE_TOKENS = 64  # FL_PAGE_TOKENS
NO_PAGE = -1


@dataclass(eq=False)
class Row:
    number: int
    prompt: tuple[int, ...]
    tokens: list[int] = field(default_factory=list)  # that it has generated
    logprobs: list[float] = field(default_factory=list)
    has_stopped: bool = False


class Pool:
    """The page numbers of the layers that see at most `window` keys, or if that is 0, all."""

    def __init__(self, window: int, page_bytes: int) -> None:
        self.window, self.page_bytes = window, page_bytes
        self.size, self.free = 0, list[int]()

    def keep_only(self, pages: list[int], wanted: range) -> None:
        for col, page in enumerate(pages):
            if page != NO_PAGE and col not in wanted:
                self.free.append(page)
                pages[col] = NO_PAGE

    def fill(self, pages: list[int], cols: int, wanted: range) -> None:
        pages[:] = (pages + [NO_PAGE] * cols)[:cols]
        for col in wanted:
            if pages[col] == NO_PAGE:
                self.size += not self.free
                pages[col] = self.free.pop() if self.free else self.size - 1


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Group:
    """Rows that had the same tokens when they joined. They share the cache of those, and stay the same length."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.prefix = rows, (*rows[0].prompt, *rows[0].tokens)[:-1]
        self.pages: dict[tuple[Pool, Row | None], list[int]] = {}  # the prefix's are under None

    @property
    def step(self) -> int:
        return len(self.rows[0].tokens)

    @property
    def position(self) -> int:
        """Of the next step's input, and so the count of cached tokens."""
        return len(self.rows[0].prompt) + self.step - 1

    def wanted(self, pool: Pool, steps: int) -> tuple[range, range]:
        """Which of the prefix's pages, and of each row's own, the next steps read or write."""
        shared, first = len(self.prefix), max(0, self.position + 1 - pool.window) if pool.window else 0
        of_prefix = range(first // PAGE_TOKENS if first < shared else _pages_for(shared), _pages_for(shared))
        return of_prefix, range(max(0, first - shared) // PAGE_TOKENS, _pages_for(self.position + steps - shared))

    def table(self, pool: Pool) -> Iterator[list[int]]:
        return (self.pages[pool, None] + self.pages[pool, row] for row in self.rows)


class Segment(NamedTuple):
    groups: list[Group]
    joining: list[Group]  # the last of those, whose prefixes are yet to be run
    steps: int

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]


class Scheduler:
    """Each row makes at most `limit` tokens, and takes `row_bytes` besides its pages.

    With `in_step`, the rows of a segment have all made as many tokens.
    """

    def __init__(
        self, rows: Iterable[Row], limit: int, pools: Sequence[Pool], row_bytes: int, slots: int, in_step: bool
    ) -> None:
        self.limit, self.pools, self.row_bytes, self.slots, self.in_step = limit, pools, row_bytes, slots, in_step
        self.budget: float = math.inf  # in bytes. One row may exceed it.
        self.planned = 0  # bytes, for the latest segment
        self.running: list[Group] = []
        self.waiting: list[Group] = []
        self._enqueue(rows)

    def is_finished(self, row: Row) -> bool:
        return row.has_stopped or len(row.tokens) >= self.limit

    def plan(self, most_steps: int) -> Segment | None:
        """None once every row has finished. Rows that joined last are the first to wait again."""
        for group in self.running:
            group.rows = [row for row in group.rows if not self.is_finished(row)]
        earlier, self.running = self.running, [group for group in self.running if group.rows]
        evicted = self._evict(most_steps)
        joining = [] if evicted else self._admit(most_steps)
        self._enqueue(evicted)
        self.planned = sum(self._bytes(group, len(group.rows), most_steps) for group in self.running)
        if not self.running:
            self._move_pages(earlier, 0)
            return None
        step = min(group.step for group in self.running)
        joins = [group.step for group in self.waiting if self.in_step and group.step > step]
        steps = min(most_steps, min([self.limit, *joins]) - step)
        self._move_pages(earlier, steps)
        return Segment(list(self.running), joining, steps)

    def withdraw(self, groups: Sequence[Group], sizes: Sequence[int]) -> None:
        """For when memory has run out. The groups wait again, and later segments take less than the latest.

        Each pool is cut to its size, past which no page of another group may have been written.
        """
        self._enqueue(row for group in groups for row in group.rows)
        self.running = [group for group in self.running if group not in groups]
        self.budget = 0.75 * min(self.planned, self.budget)
        for pool, size in zip(self.pools, sizes, strict=True):
            pool.size = min(pool.size, size)
            lists = [pages for group in self.running for (its, _), pages in group.pages.items() if its is pool]
            for pages in lists:
                pages[:] = [page if page < size else NO_PAGE for page in pages]
            pool.free = sorted(set(range(pool.size)).difference(*lists))

    def _enqueue(self, rows: Iterable[Row]) -> None:
        """At the front."""
        alike: dict[tuple[tuple[int, ...], ...], list[Row]] = {}
        for row in rows:
            if not self.is_finished(row):
                alike.setdefault((row.prompt, tuple(row.tokens)), []).append(row)
        self.waiting[:0] = map(Group, alike.values())

    def _bytes(self, group: Group, rows: int, steps: int) -> int:
        wanted = [(pool.page_bytes, *group.wanted(pool, min(steps, self.limit - group.step))) for pool in self.pools]
        return rows * self.row_bytes + sum(size * (len(shared) + rows * len(own)) for size, shared, own in wanted)

    def _evict(self, steps: int) -> list[Row]:
        evicted: list[Row] = []
        while sum(self._bytes(group, len(group.rows), steps) for group in self.running) > self.budget:
            last = self.running[-1]
            if len(self.running) == len(last.rows) == 1:
                break
            evicted.insert(0, last.rows.pop())
            if not last.rows:
                self.running.pop()
        return evicted

    def _admit(self, steps: int) -> list[Group]:
        """In the queue's order. A group is split only if it would not fit alone."""
        now = min((group.step for group in self.running or self.waiting), default=0)
        room = self.budget - sum(self._bytes(group, len(group.rows), steps) for group in self.running)
        slots, joining = self.slots - sum(len(group.rows) for group in self.running), []
        for group in [group for group in self.waiting if not self.in_step or group.step == now]:
            counts = range(min(slots, len(group.rows)), 0, -1)
            count = next((count for count in counts if self._bytes(group, count, steps) <= room), 0)
            if count == len(group.rows):
                self.waiting.remove(group)
            elif self.running:
                break
            elif len(rows := group.rows) == 1:
                self.waiting.remove(group)
            else:
                group.rows, group = rows[max(count, 1) :], Group(rows[: max(count, 1)])
            room, slots = room - self._bytes(group, len(group.rows), steps), slots - len(group.rows)
            self.running.append(group)
            joining.append(group)
        return joining

    def _move_pages(self, earlier: list[Group], steps: int) -> None:
        """All that are given up come back before any is handed out."""
        for group in earlier:
            for (pool, row), pages in list(group.pages.items()):
                if group.rows and (row is None or row in group.rows):
                    pool.keep_only(pages, group.wanted(pool, min(steps, self.limit - group.step))[row is not None])
                else:
                    pool.keep_only(group.pages.pop((pool, row)), range(0))
        for group in self.running:
            for pool in self.pools:
                shared, own = group.wanted(pool, min(steps, self.limit - group.step))
                for owner, wanted in ((None, shared), *((row, own) for row in group.rows)):
                    pool.fill(group.pages.setdefault((pool, owner), []), wanted.stop, wanted)
