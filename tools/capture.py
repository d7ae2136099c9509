"""Saves the Q, K and V that a Hugging Face model computes on a text, for `shardattn-load --replay`.

pip install torch transformers safetensors
python tools/capture.py trace.safetensors --text README.md
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def capture(model_name: str, text: str, max_tokens: int, every: int) -> tuple[dict[str, torch.Tensor], float]:
    """Returns the kept layers' [tokens, heads, dim] tensors, after RoPE, and the attention scale."""
    layers: list[list[torch.Tensor]] = []
    scales: set[float] = set()

    def attend(
        module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        layers.append([tensor[0].transpose(0, 1).to(torch.bfloat16).contiguous() for tensor in (q, k, v)])
        scales.add(kwargs.get("scaling") or q.shape[-1] ** -0.5)
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("capture", attend)
    model = AutoModel.from_pretrained(model_name, attn_implementation="capture", dtype=torch.float32)
    limit = min(max_tokens, model.config.max_position_embeddings)
    tokens = AutoTokenizer.from_pretrained(model_name)(
        text, return_tensors="pt", truncation=True, max_length=limit
    )
    with torch.inference_mode():
        model(tokens["input_ids"], use_cache=False)
    if len(scales) != 1:
        raise SystemExit(f"{model_name} has {len(scales)} attention scales; a trace needs exactly one")
    kept = enumerate(layers[::every])
    return {
        f"layers.{i}.{name}": tensor for i, layer in kept for name, tensor in zip("qkv", layer, strict=True)
    }, scales.pop()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file for the model to read")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="such as openai-community/gpt2"
    )
    parser.add_argument("--tokens", type=positive, default=2048, help="the most tokens to read")
    parser.add_argument("--every", type=positive, default=1, help="keep every Nth layer")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")
    if not text:
        parser.error(f"{arguments.text} is empty")
    tensors, scale = capture(arguments.model, text, arguments.tokens, arguments.every)
    save_file(tensors, arguments.output, metadata={"model": arguments.model, "scale": repr(scale)})
    print(
        f"{arguments.output}: {len(tensors) // 3} layers, with Q of shape {list(tensors['layers.0.q'].shape)}"
    )


if __name__ == "__main__":
    main()
