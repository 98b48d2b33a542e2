"""Hugging Face data sets are read by name, or from a folder. No test reaches the Hub."""

import json
from pathlib import Path

import datasets
import pytest

import trainwright as tw
from trainwright_dataset.locations import content_hash, locate_files, short_name

LABELS = ["lost_card", "refund", "other"]
FEATURES = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=LABELS)})
CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/train.parquet}, {split: test, path: en/test.parquet}]
- config_name: fr
  data_files: [{split: train, path: fr/train.parquet}]
---
"""


def make_split(name, labels=(0, 1, 2) * 20):
    columns = {"text": [f"{name} {n}" for n in range(len(labels))], "label": list(labels)}
    return datasets.Dataset.from_dict(columns, FEATURES)


@pytest.fixture(autouse=True)
def repository(folder, monkeypatch):
    """Lay out the folder `bank` like a repository on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("en/train", "en/test", "fr/train"):
        Path("bank", name).parent.mkdir(parents=True, exist_ok=True)
        make_split(name).to_parquet(f"bank/{name}.parquet")
    Path("bank/README.md").write_text(CARD)


def load(**options):
    options = {"prompt": "text", "answer": "label", **options}
    Path("task.json").write_text(json.dumps({"family": "dataset", "options": options}))
    engine = tw.Engine()
    return engine.family(engine.task("task.json"))


def test_a_config_and_its_splits_are_read_with_the_names_of_the_classes():
    family = load(file="bank:en:train", test_file="bank:en:test")
    assert family.example("tiny")["prompt"].startswith("en/train")
    items = family.split("test", 1000)
    assert [(item["prompt"], item["answer"]) for item in items] == [(f"en/test {n}", LABELS[n % 3]) for n in range(60)]


def test_a_downloaded_parquet_file_has_the_names_of_the_classes_and_no_label_for_minus_one():
    make_split("row", (0, 1, 2, -1) * 20).to_parquet("train.parquet")
    assert set(load(file="train.parquet").train_answers()) == set(LABELS)


def test_a_saved_data_set_is_read():
    datasets.DatasetDict(train=make_split("train"), test=make_split("test")).save_to_disk("saved")
    assert load(file="saved", test_file="saved").split("test", 1)[0]["prompt"] == "test 0"


def test_a_name_on_the_hub_is_loaded_once_and_can_be_the_task(monkeypatch):
    calls = []

    def load_dataset(path, name, split, revision):
        calls.append((path, name, split, revision))
        return make_split(split)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = {"prompt": "text", "answer": "label", "test_file": "hf:acme/bank"}
    task = tw.Engine().task("hf:acme/bank@v2:en:train[:60]", options=options)
    assert calls == [("acme/bank", None, "test", None), ("acme/bank", "en", "train[:60]", "v2")]
    assert task.label == "bank-en-train-60"


@pytest.mark.parametrize(
    "key, written, located, name",
    [
        ("file", "hf:acme/bank", "hf:acme/bank:train", "bank-train"),
        ("dev_file", "hf://datasets/acme/bank", "hf:acme/bank:validation", "bank-validation"),
        ("test_file", "hf:acme/bank:v1.1:eval", "hf:acme/bank:v1.1:eval", "bank-v1-1-eval"),
    ],
)
def test_each_option_has_its_usual_split(key, written, located, name):
    assert locate_files({key: written}, Path()) == {key: located}
    assert short_name(located) == name


def test_the_hash_follows_the_rows_and_not_the_folder():
    before = content_hash("bank:en:train")
    Path("bank").rename("moved")
    assert content_hash("moved:en:train") == before
    make_split("changed").to_parquet("moved/en/train.parquet")
    assert content_hash("moved:en:train") != before


@pytest.mark.parametrize(
    "file, message",
    [
        ("bank", "Config name is missing.*'en', 'fr'.*NAME:CONFIG:SPLIT"),
        ("bank:fr:test", 'Unknown split "test"'),
        ("hf:./absent", "there is no such folder"),
        ("hf:acme/absent", "hf:acme/absent:train: the data set cannot be loaded"),
        ("acme/bank", "No such file or directory. A Hugging Face data set is named as hf:OWNER/NAME"),
    ],
)
def test_a_data_set_that_cannot_be_loaded_is_refused_with_the_cause(file, message):
    with pytest.raises(tw.ConfigError, match=message):
        load(file=file)
