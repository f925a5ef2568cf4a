"""Making room for the packed stacks that a checkpoint holds."""

from collections.abc import Callable
from typing import Any

import torch

from fusedlm._blocks.packed_stacks import Layout, stack_names
from fusedlm._compat.quantizers import stored_tensors
from fusedlm._hf.packed_experts.module import float_experts, float_shape, pack, placeholders

_DTYPES = {torch.uint8: "U8", torch.float32: "F32"}  # as safetensors names them


def pack_as_stored(model: Any, files: Any, layout: Callable[[int, int, int], Layout], **settings: Any) -> bool:
    """Packs each module whose stacks the files have packed, and says whether there is any.

    Raises ValueError unless they are whole, since the loader would leave missing scales unset.
    """
    modules, found = float_experts(model), False
    stored = stored_tensors(model, files, converts=False) if modules else {}
    for path, module in modules.items():
        prefix, names = f"{path.removeprefix(f'{model.base_model_prefix}.')}.", stack_names(module)
        tensors = {}
        for name in names:
            tensors |= placeholders(name, layout(*float_shape(module, name)))
        held = {name: stored.get(f"{prefix}{name}_blocks") or stored.get(prefix + name) for name in tensors}
        if not any(each and each[0] == "U8" for each in held.values()):
            continue
        for name, tensor in tensors.items():
            if held[name] != (needed := (_DTYPES[tensor.dtype], list(tensor.shape))):
                raise ValueError(
                    f"the checkpoint has {held[name] or 'nothing'} for {path}.{name}, which needs {needed}"
                )
        pack(module, tensors, **settings)
        found = True
    return found
