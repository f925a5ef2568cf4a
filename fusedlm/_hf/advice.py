"""What to change, for each reason to run stock code that costs real time and that a user can remove.

A reason is written as it is where it is raised, and a test fails if the source no longer has it. Braces stand for a
field of an f-string. They are empty, or hold a glob that the field must match.
"""

from fnmatch import fnmatchcase

# The advice that gains most comes first.
REASONS = {
    "load the model in bfloat16, or run it under autocast": (
        "float32 attention has no CUDA kernel",
        "attention on CUDA needs bfloat16 or float16, but the layer is float32",
        "it is {torch.float32} on {cuda}",
        "a GPU's delta rule is fast only in bfloat16 or float16",
        "float16 lacks the range of the head's adapter",
    ),
    "load the model in bfloat16, float16 or float32": ("there are no kernels for {torch.float64}",),
    'load the model with attn_implementation="sdpa"': (
        "the model was set to use {}",
        "eager attention was given no mask; sdpa would be fused",
        "it has no mask, and its attention is not sdpa",
        "its forward chose attention code of its own",
        "the model uses neither the stock eager nor the stock sdpa function",
        'in this release of transformers, it is fused only when loaded with attn_implementation="sdpa"',
    ),
    "pass a 2-D attention_mask in place of your own 4-D one, and mark packed documents with position_ids": (
        "it was given a full 4-D mask",
    ),
    "ask for attentions, hidden states or router logits only in the calls that read them": (
        "it was given `{output_*}`",
        "output_attentions needs the attention weights",
    ),
    "turn off the other library that patches this model, such as Liger": (
        "other code has replaced {}",
        "other code has changed {}",
        "other code has removed the patch",
    ),
    "remove the hooks, such as those of wandb.watch or of a device_map that offloads": (
        "there are hooks on all modules",
        "a module in it has hooks",
        "a layer or a module in it has hooks",
        "the stack or a module after its layers has hooks",
        "a module has hooks, or another forward",
        "a hook may read the attention weights",
        "its activation has hooks",
        "the head has hooks",
    ),
    "patch the model again": (
        "`{}` has changed since the model was patched",
        "the config's `{}` has changed since the model was patched",
        "a module in it has been replaced",
        "a layer or a module in it has been wrapped or replaced",
    ),
    "use one plain LoRA adapter, or merge the others": ("several adapters are active", "an adapter is not plain LoRA"),
    "merge the adapters for inference": ("it has adapters",),
    "leave the head out of the adapter's target_modules": (
        "the head is a {peft.*}.{}, not a plain Linear",
        "the {head} has a PEFT adapter",
    ),
    "leave the embedding out of the adapter's target_modules": ("the {embedding} has a PEFT adapter",),
    "if the memory allows, load the weights unquantised": ("a projection is a {bitsandbytes.*}.{}",),
    "use the model's own loss, or compute yours from return_log_probs=True": ("the model has a custom loss function",),
    "read only the loss of a training step, and get log-probs from return_log_probs=True": (
        "its logits have been read lately",
        "its logits are built in the forward pass",
    ),
    "compile none of the layers, which are fused already": ("a layer or a module in it is compiled",),
    "pass use_cache=False in training": ("it was given a cache", "it was given a cache under gradient checkpointing"),
    'load the model with experts_implementation="grouped_mm"': (
        "its experts implementation applies the activation itself",
    ),
    "call eval() before generate, or set TRL's disable_dropout": ("dropout is on",),
    "call eval() before generate, and leave use_cache on (in GKD, checkpointing off)": ("it uses no cache",),
    "keep the weights on one device, in one dtype": ("it mixes dtypes or devices",),
    "leave cache_implementation unset, or pass a DynamicCache": (
        "its cache is a {Static*}",
        "its cache is a {Quant*}",
        "its cache is a {Offloaded*}",
    ),
    "generate without beams or an assistant, if you can": ("it is neither greedy search nor sampling",),
    "leave out the option that adds that logits processor, if you can": ("it was given a {*Logits*}",),
    "let generate make its own cache": (
        "a streamer or a stopping criterion of the caller's may read the caller's cache",
    ),
    "lower max_new_tokens": ("it may run past the model's last position",),
    "in inference, cast the model and leave autocast off": ("it is being traced, or runs under autocast",),
    "install one of those releases of TRL, or upgrade fusedlm": ("TRL's own code runs, since its release is not {}",),
    "leave the switch on": ("switched off",),
}


def _glob(reason: str) -> str:
    return reason.replace("{}", "*").replace("{", "").replace("}", "")


def advice_for(reason: str) -> str | None:
    matches = (advice for advice, reasons in REASONS.items() for each in reasons if fnmatchcase(reason, _glob(each)))
    return next(matches, None)
