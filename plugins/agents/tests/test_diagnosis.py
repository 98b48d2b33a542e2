"""`doctor --config` checks the agent's endpoint without asking for a completion."""

import pytest

from chat_server import failure

LISTING = (200, {"data": [{"id": "qwen:latest"}, {"id": "plain", "supported_parameters": ["seed"]}]}, {})


@pytest.mark.parametrize(
    "model, response, ok, detail",
    [
        ("qwen", LISTING, True, "serves qwen"),
        ("qwn", LISTING, False, "such as qwen:latest"),
        ("plain", LISTING, False, "cannot call tools"),
        ("qwen", failure(401, "No."), False, "refuses the key"),
        ("qwen", failure(404, "No such route."), True, "could not be checked"),
        ("qwen", None, False, "cannot reach"),
    ],
)
def test_what_doctor_says_about_an_endpoint(lab, server, model, response, ok, detail):
    paths = []
    server.handle = lambda request: paths.append(request.path) or response
    settings = (f"agent.model={model}", f"agent.base_url={server.url}", "outer.type=repeater")
    report = lab.json(
        "doctor", "--config", "trainwright.toml", *(f"--set={each}" for each in settings), code=int(not ok)
    )
    (check,) = (check for check in report["checks"] if check["name"] == "agent's endpoint")
    assert (check["ok"], detail in check["detail"], set(paths)) == (ok, True, {"/v1/models"})
