"""Write a torch decoder of your own and the sampler as one ONNX graph.  Usage: python examples/own_model.py [BUNDLE]"""

import sys

import torch
from torch import nn

import qsample

VOCAB, CONTEXT, WIDTH, HEADS = 256, 64, 32, 4


class Decoder(nn.Module):
    """One transformer layer, with learned positions and no cache."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = self.qkv(x).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))  # [batch, length, VOCAB]


def main(output: str = "own-model-qsample") -> None:
    torch.manual_seed(0)
    bundle = qsample.attach(Decoder(), output, max_context=CONTEXT)

    params = qsample.SamplingParams(top_p=0.9, repetition_penalty=1.2, seed=1, max_tokens=8)
    for completion in qsample.LLM(bundle).generate([[5], [5, 9, 2]], params):
        print(*completion.token_ids)


if __name__ == "__main__":
    main(*sys.argv[1:])
