"""The demo's byte-level GPT, built from torch's modules or from Tileweld's."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tileweld as tw


class DemoConfig(NamedTuple):
    layer_count: int
    hidden_size: int
    head_count: int
    sequence_length: int
    batch_size: int
    step_count: int


class _Block(nn.Module):
    def __init__(self, config: DemoConfig) -> None:
        super().__init__()
        self.head_count, hidden_size = config.head_count, config.hidden_size
        self.qkv: nn.Module = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size))
        self.out_proj = nn.Linear(hidden_size, hidden_size)
        self.mlp: nn.Module = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        x = x + self.out_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return self.mlp(x) if isinstance(self.mlp, tw.nn.MLP) else x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: DemoConfig) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(256, config.hidden_size)
        self.position_embedding = nn.Embedding(config.sequence_length, config.hidden_size)
        self.blocks = nn.Sequential(*(_Block(config) for _ in range(config.layer_count)))
        self.head: nn.Module = nn.Sequential(nn.LayerNorm(config.hidden_size), nn.Linear(config.hidden_size, 256))
        self.log_softmax = nn.LogSoftmax(-1)

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        x = self.blocks(self.token_embedding(text[:, :-1]) + self.position_embedding.weight)
        return F.nll_loss(self.log_softmax(self.head(x)).flatten(0, 1).float(), text[:, 1:].flatten())


def replace_modules(model: GPT) -> GPT:
    """Swap in Tileweld's modules, keeping the weights."""
    for block in model.blocks:
        norm, first, activation, last = block.mlp  # type: ignore[misc]
        block.qkv = tw.nn.LayerNormLinear.from_modules(*block.qkv)  # type: ignore[misc]
        block.mlp = tw.nn.MLP.from_modules(first, last, norm=norm, activation=activation, residual=True)
        original = block.out_proj
        block.out_proj = tw.nn.Linear(original.in_features, original.out_features)  # type: ignore[union-attr, arg-type]
        block.out_proj.load_state_dict(original.state_dict())  # type: ignore[union-attr]
    model.head = tw.nn.LayerNormLinear.from_modules(*model.head)  # type: ignore[misc]
    model.log_softmax = tw.nn.LogSoftmax(-1)
    return model


def build_model(config: DemoConfig, drop_ins: bool) -> GPT:
    """Both variants start from the same weights."""
    torch.manual_seed(0)
    return replace_modules(GPT(config)) if drop_ins else GPT(config)
