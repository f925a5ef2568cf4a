"""Random shapes, strides, offsets, dtypes, masks and options, with poison round every input and output.

FUSEDLM_TEST_SEEDS=N tries N seeds of each case in the slow test.
"""

import itertools
import os

import pytest
from ops.harness import kernel_calls

from fusedlm import _C

from .cases import CASES, Dice

MANY_SEEDS = range(100, 100 + int(os.environ.get("FUSEDLM_TEST_SEEDS", "18")))
each_case = pytest.mark.parametrize("name", CASES)


def check_seeds(name, device, seeds):
    with kernel_calls() as calls:
        for seed in seeds:
            print(f"seed {seed}")
            CASES[name](Dice(seed, device))
    assert set(calls) == set(CASES[name].kernels)


def test_every_operation_has_a_case():
    assert set(itertools.chain(*(case.kernels for case in CASES.values()))) == set(_C.call_counts())


@each_case
def test_a_few_seeds(backend, name):
    """Each instruction set gets seeds of its own."""
    first = 6 * _C.cpu_isas().index(_C.cpu_isa())
    check_seeds(name, backend, range(first, first + 6))


@pytest.mark.slow
@each_case
def test_many_seeds(kernels, name):
    check_seeds(name, kernels, MANY_SEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_half", "mlp_half", "attention_part", "two_halves"])
def test_many_seeds_of_the_small_product(gpu, name):
    """Only the default family takes it."""
    check_seeds(name, gpu, MANY_SEEDS)
