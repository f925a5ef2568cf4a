"""Descriptions of halves that are wrong, and bindings that are given the wrong tensors: always a clear error."""

import contextlib
import json
import re

import pytest
import torch
from ops import halves
from torch.utils._pytree import tree_flatten, tree_unflatten

from fusedlm import _C
from fusedlm._blocks.halves import binding_of
from fusedlm._ops.torch_library import TORCH

F32 = torch.float32


def description(make=halves.mlp, **options):
    key, _ = halves.described(**make("cpu", F32, **options))
    return json.loads(key)[0]


def with_core(**changes):
    return lambda half: half | {"core": half["core"] | changes}


def with_output(data):
    return with_core(output={"weight": {"data": data}})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda half: [half], "the half must be a dict or a NamedTuple"),
        (lambda half: None, "the half has no core"),
        (lambda half: half | {"norm": None}, "the half has no member 'norm'"),
        (lambda half: half | {"core": "Mlp"}, "must be a dict with a known kind"),
        (lambda half: half | {"dtype": 2**32}, "dtype is 4294967296"),
        (lambda half: half | {"dropout": 0.5}, "seed"),
        (lambda half: half | {"pre_norm": {"kind": 3}}, "pre_norm.kind is 3"),
        (lambda half: half | {"pre_norm": half["pre_norm"] | {"kind": 0}}, "kind is 0, but it was given a tensor"),
        (with_core(kind="Mamba"), "must be a dict with a known kind"),
        (with_core(kind="Attention"), "Attention has no member 'function'"),
        (with_core(inputs=[{}] * 7), "inputs must be a list of at most 6 dicts"),
        (with_core(inputs=[]), "there are 0 inputs"),
        (with_core(output=None), "output.weight reads 0 features"),
        (with_core(function=5), "function is 5"),
        (with_output([]), "must list a place, a dtype and sizes"),
        (with_output([-1, 0, 48, 72]), "must list a place, a dtype and sizes"),
        (with_output([0, 0, *[1] * 9]), "must list a place, a dtype and sizes"),
        (with_output(torch.ones(48, 72)), "must list a place, a dtype and sizes"),
        (with_output([0, 99, 48, 72]), "output.weight has dtype unknown"),
        (with_output([0, 0]), "output.weight has shape []"),
        (with_output([0, 0, 2**62, 2**62]), "that no memory could hold"),
        (with_core(output={"weight": {"data": [0, 7, 48, 5, 16], "format": 1}}), "only an encoder can have"),
        (with_core(output={"weight": {"data": [0, 0, 48, 72], "format": -1}}), "weight has format -1"),
    ],
)
def test_a_wrong_description_is_named(spoil, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        _C.bind_half(spoil(description()))


@pytest.mark.parametrize("make", [halves.mlp, halves.attention])
def test_any_number_in_a_description_binds_with_sane_sizes_or_is_refused(make):
    own = {"has_sinks": True, "gated": True, "returns_state": True} if make is halves.attention else {}
    leaves, tree = tree_flatten(description(make, ranks={"in0": 2}, biases=("out",), residual_dropout=0.1, **own))
    bound = 0
    for place in (place for place, leaf in enumerate(leaves) if type(leaf) is int):
        for number in (-1, 0, 2**28, 2**32, 2**63 - 1, 2**64):
            with contextlib.suppress(TypeError, ValueError):
                _, *sizes = _C.bind_half(tree_unflatten([*leaves[:place], number, *leaves[place + 1 :]], tree))
                assert all(0 <= size < 2**20 for size in sizes), (place, number)
                bound += 1
    assert 0 < bound < 3 * len(leaves)


class Call:
    def __init__(self, arguments):
        key, self.tensors = halves.described(**arguments)
        self.x, self.handles = arguments["x"], binding_of(key).handles
        self.y, self.state, self.saved = binding_of(key).forward(self.x, self.tensors, saves=True)
        self.pair, self.nothing = (self.handles, self.tensors), (None,) * len(self.tensors)

    def forward(self, **changes):
        named = {"x": self.x, "halves": self.pair, "y": self.y, "state": self.state, "saved": self.saved}
        TORCH.launch(_C.halves_forward, **named | changes)

    def backward(self, **changes):
        named = {"x": self.x, "halves": self.pair, "dy": self.y, "state": self.state, "saved": self.saved}
        TORCH.launch(_C.halves_backward, **named | {"gradients": (self.handles, self.nothing)} | changes)


def other(make=halves.mlp, **changes):
    return _C.bind_half(description(make) | changes)[0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: c.forward(halves=None), "there is no half"),
        (lambda c: c.forward(halves=((), c.tensors)), "there is no half"),
        (lambda c: c.forward(halves=c.handles), "must be a tuple of at most 2 bindings"),
        (lambda c: c.forward(halves=(c.handles * 3, c.tensors)), "must be a tuple of at most 2 bindings"),
        (lambda c: c.forward(halves=(c.handles, list(c.tensors))), "must be a tuple of at most 2 bindings"),
        (lambda c: c.forward(halves=((_C.new_decoder(),), c.tensors)), "must come from bind_half"),
        (lambda c: c.forward(halves=((None,), c.tensors)), "must come from bind_half"),
        (lambda c: c.forward(halves=(c.handles, c.tensors[:-1])), "halves has 3 tensors, but a binding reads number 3"),
        (lambda c: c.forward(halves=(c.handles, c.nothing)), "output.weight must be a tensor"),
        (lambda c: c.forward(halves=(c.handles, c.tensors[::-1])), "has shape"),
        (lambda c: c.forward(halves=((other(parallel=True),), c.tensors)), "the first is parallel"),
        (lambda c: c.forward(halves=((*c.handles, other(dtype=1)), c.tensors)), "in every half"),
        (lambda c: c.forward(halves=(c.handles * 2, c.tensors)), "saved has"),
        (lambda c: c.forward(saved=c.saved[:4096]), "saved has 4096 bytes"),
        (lambda c: c.forward(saved=c.saved[1:]), "must start on a multiple of 16 bytes"),
        (lambda c: c.forward(state=c.y.clone()), "0 halves have a state, but there is room for 1"),
        (lambda c: c.forward(y=c.x), "y is read-only or overlaps another argument"),
        (lambda c: c.backward(saved=None), "saved must be a tensor"),
        (lambda c: c.backward(dstate=c.y), "the halves have no such result"),
        (lambda c: c.backward(gradients=None), "there are 1 halves, but gradients for 0"),
        (lambda c: c.backward(gradients=((other(halves.attention),), (None,) * 9)), "gradients has another core"),
        (lambda c: c.backward(gradients=c.pair), "is read-only or overlaps another argument"),
    ],
)
def test_a_wrong_call_is_named(misuse, message):
    call = Call(halves.mlp("cpu", F32))
    call.forward(), call.backward()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        misuse(call)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"returns_state": True}, "2 halves have a state"), ({"part": "before"}, "must be the only one")],
)
def test_a_call_has_one_state(options, message):
    call = Call(halves.attention("cpu", F32, **options))
    with pytest.raises(ValueError, match=message):
        call.forward(halves=(call.handles * 2, call.tensors), saved=None)
