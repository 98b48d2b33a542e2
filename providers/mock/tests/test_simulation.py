"""`simulate` rehearses a real config without any key, and apart from the real home."""

from pathlib import Path

import trainwright as tw
from toy_agent import on_tinker

RUNPOD = """
[provider]
type = "runpod"
max_pods = 3
image = "my/image"
ladder = [{ gpu = "NVIDIA H100", count = 1, max_usd_per_hour = 3 }]
"""


def configure(lab, toy_agent, provider=RUNPOD):
    on_tinker(lab, toy_agent, groups=2, held_out=["triage"], tasks=["calc_chain"])
    Path("trainwright.toml").write_text(Path("trainwright.toml").read_text() + provider)


def test_it_uses_the_real_ladder_and_batch_and_leaves_the_real_home_alone(lab, toy_agent):
    configure(lab, toy_agent)
    report = lab.json("simulate")
    low, high = report["estimate"]["total_usd_range"]
    assert low < report["simulated_usd"] < high
    assert [step["episodes"] for step in report["run"]["steps"]] == [6, 6] and report["run"]["simulated"]
    costs = lab.json("costs", "--home", report["home"])
    assert ([row["gpu"] for row in costs["gpus"]], costs["total_usd"]) == (["1x NVIDIA H100"], 0)
    assert "agent" in [row["kind"] for row in costs["kinds"]] and not tw.Home.exists(lab.home)


def test_it_shows_where_a_cap_would_stop_the_run(lab, toy_agent):
    configure(lab, toy_agent)
    assert "total_usd = 8" in lab.json("simulate", "--steps", 9, "--set", "budget.total_usd=8", code=1)["error"]


def test_it_needs_a_price_for_an_unknown_gpu_and_never_deletes_a_strangers_folder(lab, toy_agent):
    configure(lab, toy_agent, RUNPOD.replace(", max_usd_per_hour = 3", ""))
    assert "give its rung a max_usd_per_hour" in lab.json("simulate", code=2)["error"]
    (lab.home / "simulation").mkdir(parents=True)
    assert "holds something else" in lab.json("simulate", "--set", "provider.type=local", code=2)["error"]
