import pytest

import trainwright as tw
from lab import install
from trainwright import registry

HEAD = "import click, trainwright as tw\n"
TERM = "class Term(tw.RewardTerm):\n    name = {name!r}\n    def score(self, record): return 7\n"
HOOK = "@tw.hookimpl\ndef register_rewards(register): register(Term)\n"


@pytest.fixture
def add(lab, request):
    def add(source):
        module = f"plugin_{abs(hash(request.node.name))}"
        (lab.site / f"{module}.py").write_text(HEAD + source)
        install(lab.site, "acme-plugin", module)

    return add


def test_a_strangers_reward_is_listed_and_switched_on_by_config(lab, add):
    add(TERM.format(name="seven") + HOOK)
    assert {"kind": "reward", "name": "seven", "distribution": "acme-plugin", "version": "1.0"} in lab.json("plugins")
    episode = lab.json("run", "--provider", "simulator", "--set", "reward.weights.seven=2")
    assert (episode["terms"], episode["reward"]) == ({"seven": 7}, 14)


def test_a_plugin_adds_a_command(lab, add):
    add("@click.command()\ndef hello(): print('hi')\n@tw.hookimpl\ndef register_commands(register): register(hello)\n")
    assert lab.cli("hello")[:2] == (0, "hi\n")
    assert "hello" in lab.cli("--help")[1]


def test_a_plugin_that_prints_does_not_break_json(lab, add):
    add("print('loading')")
    assert lab.json("tasks")[0]["family"] == "calc_chain"


@pytest.mark.parametrize(
    "source, cause",
    [
        ("import not_there", "No module named 'not_there'"),
        (TERM.format(name="validation") + HOOK, "trainwright-reward-standard"),
        ("class Term(tw.RewardTerm): name = 'x'\n" + HOOK, "lacks score"),
        ("Term = 3\n" + HOOK, "not a RewardTerm"),
        ("@tw.hookimpl\ndef register_reward(register): ...", "register_reward"),
    ],
)
def test_a_broken_plugin_is_an_error_that_names_its_distribution(lab, add, source, cause):
    add(source)
    for command in ("plugins", "doctor"):
        code, out, err = lab.cli(command)
        assert code == 1
        assert "acme-plugin" in out + err and cause in out + err
    assert lab.cli("--help")[0] == 0


def test_every_first_party_plugin_has_its_install_command(monkeypatch):
    ours = [entry for entry in tw.Registry().entries() if entry.distribution.startswith("trainwright-")]
    ours = [entry for entry in ours if entry.distribution != "trainwright-core"]
    monkeypatch.setattr(registry.metadata, "entry_points", lambda group: ())
    assert len(ours) >= 11
    for entry in ours:
        with pytest.raises(tw.ConfigError, match=r"not installed.*pip install \./"):
            tw.Registry().get(entry.kind, entry.name)
