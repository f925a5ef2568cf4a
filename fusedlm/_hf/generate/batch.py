"""transformers' `generate_batch`, on the paged KV cache. Rows that finish are replaced from the queue."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fusedlm._compat.transformers import has_batching_manager, logits_processors
from fusedlm._engine.noise import KeyedNoise
from fusedlm._engine.rollouts import Rollouts
from fusedlm._engine.scheduler import Row
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf.generate import paged
from fusedlm._hf.generate.processors import sampling_of
from fusedlm._hf.generate.weights import Reader, Weights
from fusedlm._hf.patch import Fusion
from fusedlm._hf.recognise.evidence import is_untouched

GENERATE_BATCH = "generate_batch"
SLOTS = 256  # unless the caller sets `max_requests_per_batch`


def _processors(model: Any, config: Any) -> list[Any]:
    """Refuses those that read earlier tokens, which transformers would drop, and say so."""
    processors = logits_processors(model, config)
    unsupported = [each for each in processors if not getattr(each, "supports_continuous_batching", False)]
    require(not unsupported, f"it was given a {type(next(iter(unsupported), None)).__name__}")
    return processors


def _stops(config: Any) -> set[int]:
    stops = config.eos_token_id
    return set() if stops is None else set(torch.as_tensor(stops).flatten().tolist())


class FusedGenerateBatch(Fusion):
    """A model's `generate_batch`."""

    def __init__(self) -> None:
        super().__init__()
        self.reader = Reader()

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedGenerateBatch, ()

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            run = self._prepare(model, *args, **kwargs)
        except Unsupported as refusal:
            self.count_fallback(GENERATE_BATCH, refusal.args[0])
            return type(model).generate_batch(model, *args, **kwargs)
        return self.counted(GENERATE_BATCH, run())

    def _prepare(
        self,
        model: Any,
        inputs: list[list[int]],
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **options: Any,
    ) -> Callable[[], dict[str, Any]]:
        """As in transformers, no other option than `max_new_tokens` has any effect."""
        require(is_untouched(type(model).generate_batch), "the model has its own `generate_batch`")
        require(not record_timestamps, "it was given `record_timestamps`")
        require(not (persistent_manager or has_batching_manager(model)), "it was given `persistent_manager`")
        config = model.generation_config if generation_config is None else generation_config
        batching = continuous_batching_config or getattr(config, "continuous_batching_config", None)
        limit = config.max_new_tokens if options.get("max_new_tokens") is None else options["max_new_tokens"]
        require(limit is None or limit > 0, "it is to make no tokens")
        model.eval()  # for good, as transformers does
        weights = self.reader.weights(model, transformers.DynamicCache(config=model.config))
        refuse(paged.obstacle(weights))
        if weights.learned:
            longest = max(map(len, inputs), default=0) + (limit or sys.maxsize)
            require(longest <= len(weights.learned.weight) + 1, "it may run past the model's last position")

        stops, no_tokens = _stops(config), weights.source.new_zeros(1, 0, dtype=torch.int64)
        sampling = sampling_of(_processors(model, config), stops, config.do_sample, 0, no_tokens, weights.vocab)
        return lambda: _run(weights, sampling, inputs, config.num_return_sequences or 1, limit or sys.maxsize, batching)


def _run(weights: Weights, sampling: Any, inputs: Any, copies: int, limit: int, batching: Any) -> dict[str, Any]:
    endings = *(f"__child#{child}" for child in range(copies - 1)), ""
    names = [f"req_{number}{ending}" for number in range(len(inputs)) for ending in endings]
    rows = [Row(number, tuple(map(int, inputs[number // copies]))) for number in range(len(names))]
    if not rows:
        return {}
    noise, began = None, time.perf_counter()
    if sampling.is_random:
        seed = getattr(batching, "seed", None)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        noise = KeyedNoise(int(torch.randint(2**62, (), generator=generator, device="cpu")), weights.source.device)
    slots, wants_logprobs = (
        getattr(batching, "max_requests_per_batch", None),
        getattr(batching, "return_logprobs", False),
    )
    weights.take(own_generator=True)
    Rollouts(weights, rows, limit, sampling, noise, slots or SLOTS, wants_logprobs).run()

    from transformers.generation.continuous_batching import requests  # which older releases lack

    ending = {
        "status": requests.RequestStatus.FINISHED,
        "created_time": began,
        "lifespan": (began, time.perf_counter()),
    }
    return {
        name: requests.GenerationOutput(name, list(row.prompt), row.tokens, row.logprobs, **ending)
        for name, row in zip(names, rows, strict=True)
    }
