"""Joins the stages of a job. prime-rl cannot continue an adapter, so each stage trains a new one on merged weights.

    python join_stages.py merge BASE TRAINED TARGET
    python join_stages.py add START TRAINED STAGE TARGET

`merge` writes the model that the next stage starts from, and `add` writes the result of all the stages so far.
TRAINED is the result of the earlier stages: an adapter for the model BASE, or a whole model. STAGE is the output of the
stage that started from the model START. This script runs in prime-rl's Python environment.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
MAX_RANK = 512
"""vLLM serves no adapter of a higher rank."""
OTHER_WEIGHT_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".onnx")


def merge(base: Path, trained: Path, target: Path) -> None:
    """Write the whole model that `trained` stands for."""
    if not is_adapter(trained):
        shutil.copytree(trained, target)
        return
    factors = read_factors(trained)
    target.mkdir()
    for path in base.iterdir():
        if path.suffix == ".safetensors":
            weights = load_file(path)
            for name, weight in weights.items():
                if pair := factors.pop(name, None):
                    down, up = pair
                    weights[name] = (weight.float() + up @ down).to(weight.dtype)
            save_file(weights, target / path.name, metadata={"format": "pt"})
        elif path.is_file() and path.suffix not in OTHER_WEIGHT_FORMATS:
            shutil.copyfile(path, target / path.name)
    if factors:
        raise ValueError(f"the adapter changes {min(factors)}, which the model in {base} does not have")


def add(start: Path, trained: Path, stage: Path, target: Path) -> None:
    """Write one adapter whose change to the base model is the sum of both changes, or else a whole model."""
    if not (is_adapter(trained) and is_adapter(stage)):
        merge(start, stage, target)
        return
    rank = read_config(trained)["r"] + read_config(stage)["r"]
    if rank > MAX_RANK:
        merge(start, stage, target)
        return
    earlier, later = read_factors(trained), read_factors(stage)
    if earlier.keys() != later.keys():
        raise ValueError(f"the adapters in {trained} and {stage} change different layers")
    tensors = {}
    for name in earlier:
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{layer}.lora_A.weight"] = torch.cat([earlier[name][0], later[name][0]], dim=0)
        tensors[f"{layer}.lora_B.weight"] = torch.cat([earlier[name][1], later[name][1]], dim=1)
    shutil.copytree(trained, target)
    save_file(tensors, target / TENSORS, metadata={"format": "pt"})
    # Each adapter's scale is already in its factors.
    (target / CONFIG).write_text(json.dumps(read_config(trained) | {"r": rank, "lora_alpha": rank}, indent=2))


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read_config(adapter: Path) -> dict[str, Any]:
    return dict(json.loads((adapter / CONFIG).read_bytes()))


def read_factors(adapter: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return the matrices (down, up) for each weight that an adapter changes. The change is `up @ down`."""
    config, tensors = read_config(adapter), load_file(adapter / TENSORS)
    scale = config["lora_alpha"] / config["r"]
    factors = {}
    for layer in {name.rpartition(".lora_")[0] for name in tensors}:
        down, up = tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"]
        factors[f"{layer.removeprefix('base_model.model.')}.weight"] = (down.float(), up.float() * scale)
    return factors


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["merge", base, trained, target]:
            merge(Path(base), Path(trained), Path(target))
        case ["add", start, trained, stage, target]:
            add(Path(start), Path(trained), Path(stage), Path(target))
        case _:
            sys.exit(__doc__)
