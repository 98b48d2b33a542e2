"""Turns a checkpoint on Tinker into a PEFT adapter, without downloading the base model's weights."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from huggingface_hub import get_safetensors_metadata
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tinker_cookbook import weights

from trainwright import Model, download_model, locate_model
from trainwright_tinker.config import TinkerConfig

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_JOINED = "in_proj_qkv"
_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v")


def download_as_peft(config: TinkerConfig, tinker_path: str, folder: Path) -> None:
    """Write the adapter at `tinker_path` into `folder`. This blocks."""
    base_model = config.model.partition(":")[0]
    with tempfile.TemporaryDirectory() as scratch:
        downloaded = weights.download(tinker_path=tinker_path, output_dir=f"{scratch}/raw", base_url=config.base_url)
        outline = _write_outline(base_model, Path(scratch, "outline"))
        weights.build_lora_adapter(base_model=str(outline), adapter_path=downloaded, output_path=f"{scratch}/peft")
        shutil.copytree(f"{scratch}/peft", folder, dirs_exist_ok=True)
    adapter = json.loads((folder / _CONFIG).read_bytes()) | {"base_model_name_or_path": base_model}
    if _PARTS[0] in adapter["target_modules"]:
        save_file(_join_projections(load_file(folder / _WEIGHTS)), folder / _WEIGHTS)
        adapter["target_modules"] = sorted({*adapter["target_modules"], _JOINED} - set(_PARTS))
        # LoRA scales its update by alpha / rank, which must stay the same.
        adapter["rank_pattern"][_JOINED] = len(_PARTS) * adapter["r"]
        adapter["alpha_pattern"][_JOINED] = len(_PARTS) * adapter["lora_alpha"]
    (folder / _CONFIG).write_text(json.dumps(adapter, indent=2), "utf-8")


def _write_outline(base_model: str, folder: Path) -> Path:
    """Write a copy of the base model whose tensors are empty. The cookbook's converter reads only their names."""
    model = Model(name=locate_model(base_model, Path()), dialect="native")
    files = download_model(model, weights=False)
    # With tied embeddings, the converter would otherwise adapt the input embeddings in place of the output layer.
    names = {"lm_head.weight"}
    if model.is_folder:
        for path in files.glob("*.safetensors"):
            with safe_open(path, framework="pt") as file:
                names.update(file.keys())
    else:
        names.update(get_safetensors_metadata(model.name, revision=files.name).weight_map)
    folder.mkdir()
    shutil.copyfile(files / "config.json", folder / "config.json")
    save_file({name: torch.empty(0) for name in names}, folder / "model.safetensors")
    return folder


def _join_projections(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tinker adapts the query, key and value of linear attention apart, but the model has one layer for all three."""
    suffix = f".{_PARTS[0]}.lora_A.weight"
    for layer in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        downs, ups = ([tensors.pop(f"{layer}.{part}.lora_{half}.weight") for part in _PARTS] for half in "AB")
        tensors[f"{layer}.{_JOINED}.lora_A.weight"] = torch.cat(downs)
        tensors[f"{layer}.{_JOINED}.lora_B.weight"] = torch.block_diag(*ups)
    return tensors
