"""Copies a base model's tokenizer files, including those that transformers reads but does not write back."""

import shutil
from pathlib import Path

_PATTERNS = (
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "*vocab*",
    "merges*",
    "*.bpe",
    "*.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "chat_template*",
    "additional_chat_templates/*",
    "generation_config.json",
)


def copy_tokenizer_files(base_folder: Path, folder: Path, *, overwrite: bool) -> None:
    """Copy the vocabulary, chat templates and generation config, byte for byte and without symbolic links."""
    for pattern in _PATTERNS:
        for source in base_folder.glob(pattern):
            target = folder / source.relative_to(base_folder)
            if source.is_file() and (overwrite or not target.exists()):
                target.parent.mkdir(exist_ok=True)
                # The target may be a read-only copy of a stored file.
                target.unlink(missing_ok=True)
                shutil.copyfile(source, target)
