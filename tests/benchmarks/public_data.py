"""Turns the publishers' files of Banking77, CLINC150 and GSM8K into the arguments of `improve`.

DATA is a folder with `banking77/`, `clinc150/` and `gsm8k/`. docs/results.md names the publishers.
"""

import csv
import json
from pathlib import Path
from typing import NamedTuple


class DataSet(NamedTuple):
    train: Path
    test: Path
    prompt: str
    answer: str


def banking77(data):
    return DataSet(data / "banking77/train.csv", data / "banking77/test.csv", "text", "category")


def gsm8k(data):
    return DataSet(data / "gsm8k/train.jsonl", data / "gsm8k/test.jsonl", "question", "answer")


def clinc150(data, domain, folder):
    """Write one domain's official train and test rows into `folder` as CSV files."""
    rows = json.loads((data / "clinc150/data_full.json").read_text())
    intents = json.loads((data / "clinc150/domains.json").read_text())[domain]
    folder.mkdir(parents=True, exist_ok=True)
    paths = {split: folder / f"{domain}_{split}.csv" for split in ("train", "test")}
    for split, path in paths.items():
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "intent"), *(row for row in rows[split] if row[1] in intents)])
    return DataSet(paths["train"], paths["test"], "text", "intent")


def find(data, name, folder):
    """Return `banking77`, `gsm8k`, or the domain of CLINC150 that has this name."""
    if name == "banking77":
        return banking77(data)
    if name == "gsm8k":
        return gsm8k(data)
    return clinc150(data, name, folder)
