"""A model that transformers does not have, written as remote code is: the usual forms, under names of its own."""

import inspect

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

WIDTH, HEADS, VOCAB = 64, 4, 211
_NO_CACHE = {"cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values": None}


class OutsiderConfig(transformers.PretrainedConfig):
    model_type = "outsider"


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.epsilon = nn.Parameter(torch.ones(WIDTH)), 1e-2

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + self.epsilon).sqrt()


def apply_rope(x, cos, sin):
    """x is [batch, seq, heads, dim], and the tables are [seq, dim / 2]."""
    cos, sin, even, odd = cos[:, None], sin[:, None], x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2).to(x.dtype)


def eager_attention_forward(module, query, key, value, attention_mask, scaling, **kwargs):
    weights = (scaling * query @ key.mT + attention_mask).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class Mixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.qkv, self.out = config, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, tables, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in (apply_rope(q, *tables), apply_rope(k, *tables), v))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        return self.out(attend(self, q, k, v, mask, scaling=0.3)[0].flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH), nn.Linear(WIDTH, 96)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.embedding = config, nn.Embedding(VOCAB, WIDTH)
        self.mixer, self.feed_forward = Mixer(config), FeedForward()
        self.norms = nn.ModuleList(Scale() for _ in range(3))

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        angles = torch.outer(torch.arange(x.size(1)), 0.5 ** torch.arange(WIDTH // HEADS // 2)).to(x.device)
        mask = create_causal_mask(config=self.config, inputs_embeds=x, attention_mask=attention_mask, **_NO_CACHE)
        x = x + self.mixer(self.norms[0](x), (angles.cos(), angles.sin()), mask)
        x = x + self.feed_forward(self.norms[1](x))
        return self.norms[2](x)


class Outsider(transformers.PreTrainedModel):
    config_class = OutsiderConfig
    _supports_sdpa = _supports_attention_backend = True

    def __init__(self, config):
        super().__init__(config)
        self.stack, self.lm_head, self.loss_type = Stack(config), nn.Linear(WIDTH, VOCAB), "ForCausalLM"
        self.post_init()

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.lm_head(self.stack(input_ids, attention_mask))
        return CausalLMOutput(None if labels is None else self.loss_function(logits, labels, VOCAB), logits)


class FlatOutsider(Outsider):
    """One forward makes the mask and computes the loss."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        x = self.stack.embedding(input_ids)
        mask = create_causal_mask(config=self.config, inputs_embeds=x, attention_mask=attention_mask, **_NO_CACHE)
        logits = self.lm_head(self.stack(input_ids, mask))
        return CausalLMOutput(self.loss_function(logits, labels, VOCAB), logits)
