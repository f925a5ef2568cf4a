"""Ulysses sequence parallelism: each rank of a group holds one block of the sequence, and attends for some heads.

`shard_batch` prepares an ordinary batch for a patched model. The other names, and their signatures, are verl's.
"""

from fusedlm._ops.exchange import Gather, SeqAllToAll, all_gather_tensor, all_to_all_tensor, slice_input_tensor
from fusedlm._ops.group import (
    get_ulysses_sequence_parallel_group,
    get_ulysses_sequence_parallel_rank,
    get_ulysses_sequence_parallel_world_size,
    set_ulysses_sequence_parallel_group,
    validate_ulysses_config,
)
from fusedlm.ulysses._batch import shard_batch
from fusedlm.ulysses._verl import (
    FSDPUlyssesShardingManager,
    gather_heads_scatter_seq,
    gather_outputs_and_unpad,
    gather_seq_scatter_heads,
    ulysses_pad,
    ulysses_pad_and_slice_inputs,
)

gather_outpus_and_unpad = gather_outputs_and_unpad  # as earlier releases of verl spell it

__all__ = [
    "FSDPUlyssesShardingManager",
    "Gather",
    "SeqAllToAll",
    "all_gather_tensor",
    "all_to_all_tensor",
    "gather_heads_scatter_seq",
    "gather_outpus_and_unpad",
    "gather_outputs_and_unpad",
    "gather_seq_scatter_heads",
    "get_ulysses_sequence_parallel_group",
    "get_ulysses_sequence_parallel_rank",
    "get_ulysses_sequence_parallel_world_size",
    "set_ulysses_sequence_parallel_group",
    "shard_batch",
    "slice_input_tensor",
    "ulysses_pad",
    "ulysses_pad_and_slice_inputs",
    "validate_ulysses_config",
]
