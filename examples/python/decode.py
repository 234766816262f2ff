"""Decodes with distilgpt2 on one rank, and then by tensor parallelism over unicomm and over Gloo.

pip install huggingface_hub safetensors "tokenizers>=1"
torchrun --nproc-per-node 2 decode.py ["a prompt"]
"""

import sys
import time

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

MODEL, LAYERS, WIDTH, HEAD = "distilbert/distilgpt2", 6, 768, 64
TOKENS = 64


class Shard:
    """A rank's share of the heads, the hidden units and the vocabulary. With no group, all of them."""

    def __init__(self, weights: dict[str, Tensor], group: dist.ProcessGroup | None) -> None:
        self.group, self.weights = group, {}
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        rank = self.rank
        for name, weight in weights.items():
            if "c_attn" in name:  # Queries, keys and values lie side by side.
                weight = weight.unflatten(-1, (3, -1)).chunk(self.size, -1)[rank].flatten(-2)
            elif "c_fc" in name:
                weight = weight.chunk(self.size, -1)[rank]
            elif "c_proj" in name:  # The ranks' results are added, so only one adds the bias.
                weight = weight.chunk(self.size)[rank] if name.endswith("weight") else weight * (rank == 0)
            self.weights[name.removeprefix("transformer.")] = weight.contiguous()
        parts = self.weights["wte.weight"].chunk(self.size)
        self.vocabulary, self.first_token = parts[rank], rank * len(parts[0])

    def linear(self, name: str, x: Tensor) -> Tensor:
        return torch.addmm(self.weights[f"{name}.bias"], x, self.weights[f"{name}.weight"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, [WIDTH], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def summed(self, x: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(x, group=self.group)
        return x

    def next_token(self, tokens: list[int], start: int, cache: Tensor) -> int:
        """The likeliest token after `tokens`, of which those before `start` are in the cache."""
        end = len(tokens)
        x = self.weights["wte.weight"][tokens[start:]] + self.weights["wpe.weight"][start:end]
        for layer, (keys, values) in enumerate(cache):
            projected = self.linear(f"h.{layer}.attn.c_attn", self.norm(f"h.{layer}.ln_1", x))
            queries, keys[:, start:end], values[:, start:end] = projected.view(len(x), 3, -1, HEAD).permute(
                1, 2, 0, 3
            )
            heads = functional.scaled_dot_product_attention(
                queries, keys[:, :end], values[:, :end], is_causal=start == 0
            )
            x = x + self.summed(self.linear(f"h.{layer}.attn.c_proj", heads.transpose(0, 1).flatten(1)))
            hidden = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
            x = x + self.summed(
                self.linear(f"h.{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
            )
        score, token = (self.vocabulary @ self.norm("ln_f", x[-1])).max(0)
        best = torch.zeros(self.size, 2)
        best[self.rank] = torch.stack([score, token + self.first_token])
        return int(self.summed(best)[best[:, 0].argmax(), 1])

    def decode(self, prompt: list[int]) -> tuple[list[int], float]:
        """The tokens, and how many came in a second."""
        cache = torch.empty(LAYERS, 2, WIDTH // HEAD // self.size, len(prompt) + TOKENS, HEAD)
        tokens = [*prompt, self.next_token(prompt, 0, cache)]
        began = time.perf_counter()
        for _ in range(TOKENS):
            tokens.append(self.next_token(tokens, len(tokens) - 1, cache))
        return tokens, TOKENS / (time.perf_counter() - began)


def main() -> None:
    dist.init_process_group("unicomm")
    size, is_first = dist.get_world_size(), dist.get_rank() == 0
    if WIDTH // HEAD % size:
        sys.exit(f"{size} ranks cannot share {WIDTH // HEAD} heads")
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(sys.argv[1] if sys.argv[1:] else "A cluster of computers is").ids

    runs = {"one rank": Shard(weights, None).decode(prompt)} if is_first else {}
    for backend in "unicomm", "gloo":
        runs[f"{size} ranks, {backend}"] = Shard(weights, dist.new_group(backend=backend)).decode(prompt)
    dist.destroy_process_group()
    if is_first:
        print(tokenizer.decode(expected := runs["one rank"][0]).strip())
        for name, (tokens, speed) in runs.items():
            verdict = "the same" if tokens == expected else "OTHER"
            print(f"{name:>16}: {speed:5.1f} tokens a second, {verdict} tokens")
        sys.exit(any(tokens != expected for tokens, _ in runs.values()))


with torch.inference_mode():
    main()
