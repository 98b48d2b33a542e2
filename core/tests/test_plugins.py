"""How third-party plugins are found, used and reported when they are broken."""

import pytest

import trainwright as tw
from lab import install
from trainwright import registry

IMPORTS = "import click, trainwright as tw\n"
REWARD_TERM = "class Term(tw.RewardTerm):\n    name = {name!r}\n    def score(self, record): return 7\n"
REGISTER_TERM = "@tw.hookimpl\ndef register_rewards(register): register(Term)\n"


@pytest.fixture
def install_plugin(lab, request):
    """Return a function that installs source code as the distribution acme-plugin."""

    def install_source(source):
        # Python caches modules by name, so each test needs a name of its own.
        module = f"plugin_{abs(hash(request.node.name))}"
        (lab.site / f"{module}.py").write_text(IMPORTS + source)
        install(lab.site, "acme-plugin", module)

    return install_source


def test_a_third_party_reward_is_listed_and_switched_on_by_config(lab, install_plugin):
    install_plugin(REWARD_TERM.format(name="seven") + REGISTER_TERM)
    assert {"kind": "reward", "name": "seven", "distribution": "acme-plugin", "version": "1.0"} in lab.json("plugins")
    episode = lab.json("run", "--provider", "simulator", "--set", "reward.weights.seven=2")
    assert (episode["terms"], episode["reward"]) == ({"seven": 7}, 14)


def test_a_plugin_adds_a_command(lab, install_plugin):
    command = "@click.command()\ndef hello(): print('hi')\n"
    install_plugin(command + "@tw.hookimpl\ndef register_commands(register): register(hello)\n")
    assert lab.cli("hello")[:2] == (0, "hi\n")
    assert "Other commands:\n  hello" in lab.cli("--help")[1]


def test_a_plugin_that_prints_does_not_break_json(lab, install_plugin):
    install_plugin("print('loading')")
    assert lab.json("tasks")[0]["family"] == "calc_chain"


@pytest.mark.parametrize(
    "source, cause",
    [
        ("import not_there", "No module named 'not_there'"),
        (REWARD_TERM.format(name="validation") + REGISTER_TERM, "trainwright-reward-standard"),
        ("class Term(tw.RewardTerm): name = 'x'\n" + REGISTER_TERM, "lacks score"),
        ("Term = 3\n" + REGISTER_TERM, "not a RewardTerm"),
        ("@tw.hookimpl\ndef register_reward(register): ...", "register_reward"),
    ],
)
def test_a_broken_plugin_is_an_error_that_names_its_distribution(lab, install_plugin, source, cause):
    install_plugin(source)
    for command in ("plugins", "doctor"):
        code, out, err = lab.cli(command)
        assert code == 1
        assert "acme-plugin" in out + err and cause in out + err
    assert lab.cli("--help")[0] == 0


def test_a_missing_first_party_plugin_is_reported_with_its_install_command(monkeypatch):
    first_party = [
        entry
        for entry in tw.Registry().entries()
        if entry.distribution.startswith("trainwright-") and entry.distribution != "trainwright-core"
    ]
    monkeypatch.setattr(registry.metadata, "entry_points", lambda group: ())
    assert len(first_party) >= 11
    for entry in first_party:
        with pytest.raises(tw.ConfigError, match=r"not installed.*pip install \./"):
            tw.Registry().get(entry.kind, entry.name)
