"""What is fused in a model, what is not, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from fusedlm._compat.trl import why_bypassed
from fusedlm._hf.generate.loop import GENERATE, FusedGenerate
from fusedlm._hf.patch import patch_of
from fusedlm._hf.switches import FUSED_LOSS, PLAIN_LOSS
from fusedlm._ops.torch_library import require_module


@dataclass(frozen=True)
class Entry:
    """One operation in one module."""

    module: str  # its name in the model
    module_class: str
    operation: str
    reason: str | None  # why it is not fused; None if it is
    fallbacks: dict[str, int]  # calls that ran the stock code all the same, by reason

    @property
    def fused(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Report:
    """A snapshot. Print it, iterate over its entries, or read the totals by operation."""

    model_class: str
    entries: tuple[Entry, ...]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    @property
    def fused(self) -> dict[str, int]:
        """How many modules fuse each operation."""
        return dict(Counter(entry.operation for entry in self if entry.fused))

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
    def summary(self) -> str:
        """A few lines on what is fused and what is not."""
        if not self.entries:
            return f"{self.model_class} is not patched"
        groups = {"fused": self.fused, "stock": self.declined, "stock in some calls": self.fallbacks}
        lines = [f"  {label}: {', '.join(sorted(names))}" for label, names in groups.items() if names]
        return "\n".join([self.model_class, *lines])

    def __str__(self) -> str:
        if not self.entries:
            return f"{self.model_class} is not patched"
        groups: dict[tuple[str, str, str | None], list[Entry]] = {}
        for entry in sorted(self, key=lambda entry: entry.operation):
            groups.setdefault((entry.operation, entry.module_class, entry.reason), []).append(entry)

        rows = []
        for (operation, module_class, reason), entries in groups.items():
            rows.append((operation, f"{len(entries)} x {module_class}", f"stock: {reason}" if reason else "fused"))
            fallbacks = sum((Counter(entry.fallbacks) for entry in entries), Counter[str]())
            rows += [("", "", f"stock in {calls} call{'s' * (calls > 1)}: {why}") for why, calls in fallbacks.items()]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines = [f"  {row[0]:{widths[0]}}  {row[1]:{widths[1]}}  {row[2]}" for row in rows]
        return "\n".join([self.model_class, *lines])

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """Lists each operation of a patched model as fused or not, with the calls that have fallen back so far."""
    require_module(model)
    entries = []
    for name, module in model.named_modules():
        if patch := patch_of(module):
            counts = patch.plan.fusion.fallbacks.items() if patch.plan.fusion else ()
            removed = "other code has removed the patch" if patch.plan.fusion and not patch.in_call_path else None
            for operation, reason in patch.plan.findings.items():
                fallbacks = {why: calls for (fallen, why), calls in counts if fallen == operation}
                bypassed = why_bypassed(module) if operation in (FUSED_LOSS, PLAIN_LOSS) else None
                entries.append(Entry(name, type(module).__name__, operation, reason or removed or bypassed, fallbacks))
            if isinstance(generate := patch.plan.methods.get(GENERATE), FusedGenerate) and generate.used:
                fallbacks = {why: calls for (_, why), calls in generate.fallbacks.items()}
                entries.append(Entry(name, type(module).__name__, GENERATE, None, fallbacks))
    return Report(type(model).__name__, tuple(entries))
