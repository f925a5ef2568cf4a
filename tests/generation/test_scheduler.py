"""The scheduler and its page tables, on seeded random workloads. A page here holds the tokens written to it."""

import math
import random

import pytest

from fusedlm._engine.scheduler import NO_PAGE, PAGE_TOKENS, Pool, Row, Scheduler


def place_of(position, shared):
    """The column and the slot, as the kernels find them."""
    own = position - shared + PAGE_TOKENS * math.ceil(shared / PAGE_TOKENS)
    return divmod(position if position < shared else own, PAGE_TOKENS)


class Simulation:
    def __init__(self, seed):
        dice = self.dice = random.Random(seed)
        lengths = [dice.choice((1, 2, 64, 65, 66, 129, dice.randint(1, 200))) for _ in range(dice.randint(1, 5))]
        prompts = [tuple(dice.choices(range(9), k=length)) for length in lengths]
        self.rows = [Row(number, dice.choice(prompts)) for number in range(dice.randint(1, 12))]
        self.limit = dice.choice((1, 64, 150))
        self.lengths = {row: min(self.limit, 1 + int(dice.expovariate(1 / 50))) for row in self.rows}
        self.pools = [
            Pool(window, 10) for window in dice.sample((0, dice.choice((1, 64, 65, 100))), dice.randint(1, 2))
        ]
        slots = dice.choice((None, 1, 3, 8))
        self.scheduler = Scheduler(self.rows, self.limit, self.pools, 3, slots or len(self.rows), in_step=not slots)
        self.scheduler.budget = dice.choice((math.inf, math.inf, 0, 100, 300))
        self.memory, self.prefilled = {}, 0

    def run(self, failures=0.1):
        held = [0] * len(self.pools)
        while segment := self.scheduler.plan(self.dice.choice((5, 64, 128))):
            self.check_plan(segment)
            if self.dice.random() < failures:
                self.scheduler.withdraw(segment.joining, held)
                continue
            held = [pool.size for pool in self.pools]
            self.prefill(segment.joining)
            fails = self.dice.random() < failures
            for step in range(self.dice.randint(not fails, segment.steps)):
                self.step(segment, checks=step == 0 or self.dice.random() < 0.05)
            if fails:
                self.scheduler.withdraw(segment.groups, held := [0] * len(self.pools))
                self.memory.clear()

    def check_plan(self, segment):
        scheduler, rows, used = self.scheduler, segment.rows, 0
        assert 0 < len(rows) == len(set(rows)) <= scheduler.slots and segment.steps > 0
        assert not any(map(scheduler.is_finished, rows))
        assert not scheduler.in_step or len({len(row.tokens) for row in rows}) == 1
        waiting = [row for group in scheduler.waiting for row in group.rows]
        assert sorted(row.number for row in rows + waiting) == [
            r.number for r in self.rows if not scheduler.is_finished(r)
        ]
        for pool in self.pools:
            held = [pages for group in segment.groups for (its, _), pages in group.pages.items() if its is pool]
            held = [page for pages in held for page in pages if page != NO_PAGE]
            assert sorted(held + pool.free) == list(range(pool.size)), "a page is lost, or has two owners"
            used += len(held) * pool.page_bytes
        assert used + 3 * len(rows) <= scheduler.planned and (scheduler.planned <= scheduler.budget or len(rows) == 1)

    def write(self, pool, pages, position, shared, context):
        col, slot = place_of(position, shared)
        self.memory[pool, pages[col], slot] = context[: position + 1]

    def prefill(self, groups):
        for group in groups:
            self.prefilled += len(group.prefix)
            for pool in self.pools:
                for position in range(len(group.prefix)):
                    self.write(pool, group.pages[pool, None], position, len(group.prefix), group.prefix)

    def step(self, segment, checks):
        for group in segment.groups:
            tables = [dict(zip(group.rows, group.table(pool), strict=True)) for pool in self.pools]
            for row in (row for row in group.rows if not self.scheduler.is_finished(row)):
                context, shared = (*row.prompt, *row.tokens), len(group.prefix)
                for pool, table in zip(self.pools, tables, strict=True):
                    self.write(pool, table[row], len(context) - 1, shared, context)
                    for position in range(len(context))[-pool.window :] if checks else ():
                        col, slot = place_of(position, shared)
                        assert table[row][col] != NO_PAGE
                        assert self.memory[pool, table[row][col], slot] == context[: position + 1]
                row.tokens.append((row.number + len(row.tokens)) % 5)
                row.has_stopped = len(row.tokens) == self.lengths[row] < self.limit


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_every_row_sees_its_own_tokens_and_finishes(first):
    for seed in range(first, first + 100):
        simulation = Simulation(seed)
        simulation.run()
        assert {row: len(row.tokens) for row in simulation.rows} == simulation.lengths, seed
        assert all(len(pool.free) == pool.size for pool in simulation.pools), seed


def test_with_room_each_distinct_prompt_is_run_once():
    for seed in range(40):
        simulation = Simulation(seed)
        simulation.scheduler.budget, simulation.scheduler.slots = math.inf, len(simulation.rows)
        simulation.run(failures=0)
        assert simulation.prefilled == sum(len(prompt) - 1 for prompt in {row.prompt for row in simulation.rows})


def test_a_window_gives_old_pages_back():
    row, pools = Row(0, (1,) * 1000), [Pool(0, 1), Pool(100, 1)]
    scheduler = Scheduler([row], 2000, pools, 0, 1, in_step=True)
    while segment := scheduler.plan(128):
        row.tokens += [0] * segment.steps
    assert [pool.size for pool in pools] == [16 + 32, 4]
