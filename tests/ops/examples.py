"""One small call of each operation with most of its options on, for tests of what all operations have in common."""

from functools import partial

import torch

from .harness import check, labels, randn


def mixture(on, dtype, tokens=12, count=5, top_k=2, width=24, inner=16, biased=False, **options):
    """Keyword arguments for `experts`."""
    random, indices = partial(randn, on=on, dtype=dtype), torch.rand(tokens, count).argsort()[:, :top_k].to(on)
    arguments = {"x": random(tokens, width), "indices": indices.contiguous(), "weights": random(tokens, top_k)}
    for name, shape in (("up", (inner * (1 + options.get("gated", True)), width)), ("down", (width, inner))):
        arguments[name] = random(count, *(shape[::-1] if options.get("transposed") else shape), std=shape[1] ** -0.5)
        if biased:
            arguments[f"{name}_bias"] = random(count, shape[0], std=0.5)
    return arguments | options


def example(name, device, dtype, length=12):
    """Keyword arguments for fusedlm.functional's `name`. They are drawn afresh on each call."""
    random = partial(randn, on=device, dtype=dtype)
    if name in ("rms_norm", "layer_norm"):
        arguments = {"x": random(2, length, 48), "weight": random(48), "residual": random(2, length, 48), "eps": 1e-3}
        return arguments | ({"bias": random(48)} if name == "layer_norm" else {})
    if name == "rope":
        tables = {"cos": random(2, length, 8), "sin": random(2, length, 8)}
        return {"q": random(2, length, 4, 16), "k": random(2, length, 2, 16), **tables}
    if name in ("swiglu", "geglu"):
        return {"gate": random(2, length, 40), "up": random(2, length, 40)}
    if name == "gelu":
        return {"x": random(2, length, 40)}
    if name == "attention":
        heads = {"q": random(2, length, 4, 16), "k": random(2, length, 2, 16), "v": random(2, length, 2, 16)}
        return {**heads, "key_mask": (torch.rand(2, length) < 0.8).to(device), "causal": True, "window": 7}
    if name == "experts":
        return mixture(device, dtype, length, biased=True)
    stateful = {"restarts": (torch.rand(2, length) < 0.1).to(device), "output_final_state": True}
    if name == "causal_conv1d":
        filters = {"weight": random(40, 4), "bias": random(40), "activation": "silu"}
        return {"x": random(2, length, 40), **filters, "initial_state": random(2, 40, 4), **stateful}
    if name == "chunk_gated_delta_rule":
        heads = {"q": random(2, length, 2, 16), "k": random(2, length, 2, 16), "v": random(2, length, 4, 24)}
        gates = {"g": random(2, length, 4), "beta": random(2, length, 4), "A_log": random(4), "dt_bias": random(4)}
        options = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        return heads | gates | {"initial_state": random(2, 4, 16, 24).float()} | options | stateful
    loss = {"target": labels(2, length, vocab=50, on=device), "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0}
    if name == "cross_entropy":
        return {"logits": random(2, length, 50), **loss}
    head = {"hidden": random(2, length, 32), "weight": random(50, 32, std=0.2), "bias": random(50)}
    if name == "linear_divergence":
        teacher = {"teacher_hidden": random(2, length, 24), "teacher_weight": random(50, 24, std=0.2)}
        options = {"beta": 0.3, "temperature": 0.7, "softcap": 9.0, "return_entropy": True}
        return head | teacher | {"teacher_bias": random(50), "mask": loss["target"] != -100} | options
    if name == "linear_logprobs":
        return head | {"target": loss["target"], "temperature": 0.7, "softcap": 9.0}
    assert name == "linear_cross_entropy"
    return head | loss


def check_example(name, arguments, **settings):
    noise = head_noise(**arguments) if name == "linear_cross_entropy" else None
    if name == "linear_divergence":
        noise = divergence_noise(**arguments)
    return check(name, noise=noise, **settings, **arguments)


def head_noise(hidden, target, reduction="mean", **_):
    """For `check`. A reduced loss adds up the roundings of its rows' logits, which may happen to cancel in plain."""
    rows = max(int(target.ne(-100).sum()), 1)
    spread = {"none": 0, "sum": rows**0.5, "mean": rows**-0.5}[reduction]
    return {"out0": 2 * torch.finfo(hidden.dtype).eps * spread}


def divergence_noise(hidden, mask=None, reduction="mean", **_):
    """Likewise, for two heads."""
    live = torch.ones(hidden.shape[:-1]) if mask is None else mask
    return {"out0": 2 * head_noise(hidden, torch.where(live.bool(), 0, -100), reduction)["out0"]}
