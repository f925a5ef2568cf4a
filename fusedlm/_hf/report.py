"""What is fused in a model, what has run, and what to change where the stock code did."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from fusedlm._compat.trl import why_bypassed
from fusedlm._hf.advice import REASONS, advice_for
from fusedlm._hf.experts.holder import EXPERT_LORA
from fusedlm._hf.generate.batch import GENERATE_BATCH
from fusedlm._hf.generate.loop import GENERATE, FusedGenerate
from fusedlm._hf.generate.paged import PAGED
from fusedlm._hf.layers.decoder import HALF, LAYER, FusedLayer
from fusedlm._hf.layers.encoder import OPERATION as ENCODER_LAYER
from fusedlm._hf.offload import OFFLOAD
from fusedlm._hf.padding.stack import PADDING
from fusedlm._hf.patch import Fusion, patch_of
from fusedlm._hf.switches import FUSED_LOSS, PLAIN_LOSS
from fusedlm._ops.torch_library import require_module

_SKIPPED = {PADDING: "the layers' tokens", ENCODER_LAYER: "the encoder's tokens", FUSED_LOSS: "the head's rows"}
_SKIPPED[LAYER] = _SKIPPED[ENCODER_LAYER]  # only an encoder's layers count their own
_MOST_ADVICE = 3  # lines of a summary


@dataclass(frozen=True)
class Entry:
    """One operation in one module."""

    module: str  # its name in the model
    module_class: str
    operation: str
    reason: str | None  # why it is not fused; None if it is
    fallbacks: dict[str, int]  # calls that ran the stock code all the same, by reason
    fused_calls: int  # that ran the kernels, on their own or inside a whole layer
    tokens: int  # that it was given, if it can skip some
    skipped_tokens: int

    @property
    def fused(self) -> bool:
        return self.reason is None

    @property
    def stock_calls(self) -> int:
        return sum(self.fallbacks.values())


@dataclass(frozen=True)
class Report:
    """A snapshot. Print it or its summary, iterate over its entries, or read the totals by operation."""

    model_class: str
    entries: tuple[Entry, ...]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def _totals(self, count: Callable[[Entry], int]) -> dict[str, int]:
        """By operation, without zeros."""
        totals = Counter[str]()
        for entry in self:
            totals[entry.operation] += count(entry)
        return dict(+totals)

    @property
    def fused(self) -> dict[str, int]:
        """How many modules fuse each operation, whether or not they have run."""
        return self._totals(lambda entry: entry.fused)

    @property
    def declined(self) -> dict[str, set[str]]:
        """Why operations were left to the stock code when the model was patched."""
        reasons: dict[str, set[str]] = {}
        for entry in self:
            if entry.reason is not None:
                reasons.setdefault(entry.operation, set()).add(entry.reason)
        return reasons

    @property
    def fallbacks(self) -> dict[str, dict[str, int]]:
        """How many calls of each fused operation have run the stock code since, by reason."""
        totals: dict[str, Counter[str]] = {}
        for entry in self:
            totals.setdefault(entry.operation, Counter()).update(entry.fallbacks)
        return {operation: dict(counts) for operation, counts in totals.items() if counts}

    @property
    def fused_calls(self) -> dict[str, int]:
        """How many calls of each operation have run the kernels."""
        return self._totals(lambda entry: entry.fused_calls)

    @property
    def stock_calls(self) -> dict[str, int]:
        """The totals of `fallbacks`. A module that was declined is not watched, so its calls are not among them."""
        return self._totals(lambda entry: entry.stock_calls)

    @property
    def skipped(self) -> dict[str, float]:
        """The share of its tokens that each operation has skipped, of those that can and have been given any."""
        skipped, tokens = self._totals(lambda entry: entry.skipped_tokens), self._totals(lambda entry: entry.tokens)
        return {operation: skipped.get(operation, 0) / given for operation, given in tokens.items()}

    @property
    def advice(self) -> dict[str, set[str]]:
        """What to change, best first, and the operations that each change would keep from the stock code."""
        operations = {advice: set[str]() for advice in REASONS}
        for operation, reasons in (*self.declined.items(), *self.fallbacks.items()):
            for advice in filter(None, map(advice_for, reasons)):
                operations[advice].add(operation)
        return {advice: names for advice, names in operations.items() if names}

    @property
    def summary(self) -> str:
        """A few lines on what has run, and on what to change."""
        if not self.entries:
            return f"{self.model_class} is not patched"
        fused, stock, declined = self.fused_calls, self.stock_calls, self._totals(lambda entry: not entry.fused)
        planned = self.fused.keys() - fused.keys() - stock.keys()
        if LAYER in fused:  # a whole layer with a delta net or experts falls back to its other half
            planned.discard(HALF)
        if FUSED_LOSS in fused:  # which takes the loss too
            planned.discard(PLAIN_LOSS)
            declined.pop(PLAIN_LOSS, None)
        lists = {
            "Fused calls": [f"{name} {calls}" for name, calls in fused.items()],
            "Stock calls": [f"{name} {calls}" for name, calls in stock.items()],
            "Always stock": [f"{name} in {_some(count, 'module')}" for name, count in declined.items()],
            "Planned, but no call counted": [*planned],
            "Skipped": [f"{share:.0%} of {_SKIPPED[name]}" for name, share in self.skipped.items()],
        }
        lines = [f"{label}: {', '.join(sorted(items))}" for label, items in lists.items() if items]
        lines += [f"To fuse {', '.join(sorted(names))}: {text}" for text, names in self.advice.items()][:_MOST_ADVICE]
        return "\n  ".join([f"{self.model_class} (calls under torch.compile are not counted)", *lines])

    def __str__(self) -> str:
        if not self.entries:
            return self.summary
        groups: dict[tuple[str, str, str | None], list[Entry]] = {}
        for entry in sorted(self, key=lambda entry: entry.operation):
            groups.setdefault((entry.operation, entry.module_class, entry.reason), []).append(entry)

        rows = []
        for (operation, module_class, _), entries in groups.items():
            first, *others = _verdicts(entries)
            rows += [(operation, f"{len(entries)} x {module_class}", first), *(("", "", other) for other in others)]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines = [f"  {row[0]:{widths[0]}}  {row[1]:{widths[1]}}  {row[2]}" for row in rows]
        return "\n".join([self.summary, "", *lines])

    __repr__ = __str__


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _verdicts(entries: list[Entry]) -> Iterator[str]:
    """The last column of the table, for modules that have the same plan."""
    calls, reason = sum(entry.fused_calls for entry in entries), entries[0].reason
    fallbacks = sum((Counter(entry.fallbacks) for entry in entries), Counter[str]())
    if calls:
        yield f"fused in {_some(calls, 'call')}"
    elif not (reason or fallbacks):
        yield "planned"
    stock = [("stock", reason)] if reason else []
    for label, why in stock + [(f"stock in {_some(count, 'call')}", why) for why, count in fallbacks.items()]:
        yield f"{label}: {why}"
        if advice := advice_for(why):
            yield f"  -> {advice}"


def _enclosing_layers(model: nn.Module) -> dict[str, tuple[Fusion, set[str]]]:
    """By module name: the whole layer that does the module's work without calling it, and in which operations."""
    layers: dict[str, tuple[Fusion, set[str]]] = {}
    for name, module in model.named_modules():
        fusion = patch.plan.fusion if (patch := patch_of(module)) else None
        if not isinstance(fusion, FusedLayer):
            continue
        for form in fusion.forms():
            for path in filter(None, form.spec.paths_in_c()):
                layers.setdefault(".".join(filter(None, (name, *path))), (fusion, set()))[1].add(form.name)
    return layers


def _fallbacks(fusion: Fusion, operation: str) -> Counter[str]:
    counts = dict(fusion.fallbacks)  # another thread may be counting
    return Counter({why: calls for (fallen, why), calls in counts.items() if fallen == operation})


def _counts(
    operation: str, fusion: Fusion, enclosing: tuple[Fusion, set[str]] | None
) -> tuple[dict[str, int], int, int, int]:
    """An Entry's."""
    fallbacks, calls = _fallbacks(fusion, operation), fusion.served[operation]
    if enclosing:
        layer, wholes = enclosing
        refused = _fallbacks(layer, operation)  # a layer that exchanges heads calls attention itself
        fallbacks, calls = fallbacks + refused, calls + sum(layer.served[whole] for whole in wholes) - refused.total()
    return dict(fallbacks), calls, fusion.tokens[operation], fusion.skipped[operation]


def report(model: nn.Module) -> Report:
    """Lists each operation of a patched model as fused or not, with the calls that have been counted so far."""
    require_module(model)
    entries, layers = [], _enclosing_layers(model)
    for name, module in model.named_modules():
        if patch := patch_of(module):
            fusion, kind = patch.plan.fusion or Fusion(), type(module).__name__
            removed = "other code has removed the patch" if patch.plan.fusion and not patch.in_call_path else None
            for operation, reason in patch.plan.findings.items():
                bypassed = why_bypassed(module) if operation in (FUSED_LOSS, PLAIN_LOSS) else None
                enclosing = None if reason else layers.get(name.replace(".base_layer", ""))  # less PEFT's wrappers
                counts = _counts(operation, fusion, enclosing)
                entries.append(Entry(name, kind, operation, reason or removed or bypassed, *counts))
            if isinstance(generate := patch.plan.methods.get(GENERATE), FusedGenerate) and generate.used:
                entries.append(Entry(name, kind, GENERATE, None, *_counts(GENERATE, generate, None)))
            counters = {OFFLOAD: fusion, EXPERT_LORA: fusion, PAGED: generate}  # listed once they have counted
            counters |= {} if PADDING in patch.plan.findings else {PADDING: fusion}
            for operation, counter in (*counters.items(), (GENERATE_BATCH, patch.plan.methods.get(GENERATE_BATCH))):
                if isinstance(counter, Fusion) and any(counts := _counts(operation, counter, None)):
                    entries.append(Entry(name, kind, operation, None, *counts))
    return Report(type(model).__name__, tuple(entries))
