"""The process's sequence-parallel group. Wherever a function takes `group`, None stands for this one."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

Group = ProcessGroup | None

MIN_SIZE = 2  # in a smaller group a patched model runs as it does without one

_group: Group = None
_pending_size: int | None = None  # asked for before torch.distributed was initialised
_adjacent: dict[tuple[Group, int], ProcessGroup] = {}  # the groups made here, by world and size


class UlyssesError(ValueError, AssertionError):
    """Sequence parallelism cannot give the right result. Code written for verl catches this as an AssertionError."""


def set_ulysses_sequence_parallel_group(group: Group) -> None:
    """From now on, patched models take their inputs as this rank's block of a sequence. None turns that off."""
    global _group, _pending_size
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be None or a ProcessGroup that this rank belongs to, not {group!r}")
    _group, _pending_size = group, None


def get_ulysses_sequence_parallel_group() -> Group:
    """The group that was set, or that the switch `ulysses_sp_size` made. Initially None."""
    if _pending_size is not None and dist.is_initialized():
        request_size(_pending_size)
    return _group


def get_ulysses_sequence_parallel_world_size(group: Group = None) -> int:
    """How many ranks share a sequence: 1 without a group."""
    group = resolve(group)
    return 1 if group is None else group.size()


def get_ulysses_sequence_parallel_rank(group: Group = None) -> int:
    """Which block of the sequence this rank holds: 0 without a group."""
    group = resolve(group)
    return 0 if group is None else group.rank()


def validate_ulysses_config(num_heads: int, ulysses_sequence_size: int) -> None:
    """Raises unless this many query heads can be shared equally among this many ranks."""
    if ulysses_sequence_size > 1 and num_heads % ulysses_sequence_size:
        sizes = ", ".join(str(size) for size in range(1, num_heads + 1) if num_heads % size == 0)
        raise UlyssesError(
            f"{num_heads} attention heads cannot be split among {ulysses_sequence_size} ranks. "
            f"The sequence-parallel size must divide the number of heads: {sizes}."
        )


def resolve(group: Group) -> Group:
    return get_ulysses_sequence_parallel_group() if group is None else group


def parallel_group() -> Group:
    """The group over which patched models split their sequences just now, if they do."""
    group = get_ulysses_sequence_parallel_group()
    return group if group is not None and group.size() >= MIN_SIZE else None


def request_size(size: int) -> None:
    """Sets a group of `size` adjacent ranks, as soon as there are ranks. One that the user has set is kept."""
    global _pending_size
    if not dist.is_initialized():
        set_ulysses_sequence_parallel_group(None)
        _pending_size = size
    elif _group is not None and _group not in _adjacent.values():
        if _group.size() != size:
            raise UlyssesError(f"ulysses_sp_size is {size}, but the group that was set has {_group.size()} ranks")
    elif dist.get_world_size() % size:
        raise UlyssesError(f"ulysses_sp_size is {size}, which does not divide the world size, {dist.get_world_size()}")
    else:
        key = dist.group.WORLD, size
        if key not in _adjacent:
            _adjacent[key], _ = dist.new_subgroups(size)
        set_ulysses_sequence_parallel_group(_adjacent[key])


def device_of(group: Group) -> torch.device:
    """Where to put a few numbers that the host sends through `group`. None is the default group here."""
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
