"""Tests of each way in which Runpod's API is known to fail. The machines are fakes, and the clock runs fast."""

import asyncio
import base64
import email.utils
import logging
import time

import pytest

import trainwright as tw
from clouds import bundle, eventually
from fake_runpod import KEY, NO_STOCK, SPEC, FakeRunpod, FastClock, problem
from loopback import LoopbackServer
from trainwright_fleet import Machine, SshAccess, Throttled, check_remote_access
from trainwright_runpod import RunpodProvider, rest
from trainwright_runpod.backend import RunpodBackend

SPEED = 150
with_both_apis = pytest.mark.parametrize("kind", ["rest", "sdk"])


class InstantMachine(Machine):
    """A machine on which every job succeeds at once."""

    async def prepare(self, bundle):
        return True

    async def start(self, key, bundle, seconds):
        pass

    async def poll(self, key):
        return None

    async def fetch(self, key, folder):
        folder.outputs.mkdir()
        folder.result.write_text(tw.Result(scores=[1]).model_dump_json())

    async def stop(self):
        pass


@pytest.fixture
def api(folder, monkeypatch):
    async def connect(self, pod):
        return InstantMachine()

    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setattr(RunpodBackend, "clock", FastClock(SPEED))
    monkeypatch.setattr(RunpodBackend, "connect", connect)
    with FakeRunpod(folder) as api:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", api.url)
        yield api
    assert not api.breaches


def make_provider(api, kind="rest", **keys):
    return RunpodProvider(RunpodProvider.Config(api=kind, **keys), api.folder / "provider")


async def run_job(api, kind="rest", before_closing=None, **keys):
    """Run one job and return its result, and check that no pod of ours is left.

    `before_closing` is awaited after the job has ended, while the pool is still running.
    """
    others = set(api.pods)
    provider = make_provider(api, kind, **keys)
    try:
        handle = await provider.start(await asyncio.to_thread(bundle), "job-1")
        while await provider.poll(handle):
            await asyncio.sleep(0.01)
        result = await provider.collect(handle, api.folder)
        await provider.cancel(handle)
        if before_closing:
            await before_closing()
    finally:
        await provider.close()
    assert set(api.pods) == others
    return result


@with_both_apis
async def test_a_pod_is_created_without_the_accounts_key_and_deleted(api, kind):
    handlers = list(logging.root.handlers)
    assert (await run_job(api, kind)).scores
    (request,) = api.made
    assert (request["gpu"]["id"], request["gpu"]["count"], request["args"]) == (
        "NVIDIA RTX A5000",
        1,
        SshAccess.command,
    )
    assert request["env"]["PUBLIC_KEY"] == request["env"]["SSH_PUBLIC_KEY"] != ""
    assert KEY not in str(request) + base64.b64decode(request["env"]["TRAINWRIGHT_PLAN"]).decode()
    assert not any(KEY.encode() in path.read_bytes() for path in api.folder.rglob("*") if path.is_file())
    assert (api.folder / "provider/keys/client").stat().st_mode & 0o077 == 0
    assert logging.root.handlers == handlers


@pytest.mark.skipif(not SPEC, reason="RUNPOD_OPENAPI does not name the OpenAPI file of Runpod's REST v2")
async def test_the_openapi_file_is_really_applied(api):
    await run_job(api)
    assert api.made[0]["gpu"]["minCudaVersion"] == "12.8"
    api.check("/v2/pods", "POST", {**api.made[0], "gpuCount": 2}, 201, {"id": "pod1"})
    assert any("gpuCount" in breach for breach in api.breaches) and len(api.breaches) > 2
    api.breaches.clear()


@pytest.mark.parametrize(
    "kind, reply", [("rest", problem(400, NO_STOCK)), ("rest", problem(403)), ("sdk", problem(400, NO_STOCK))]
)
async def test_no_stock_or_no_access_means_the_next_rung(api, kind, reply):
    api.script["create"] = [reply]
    assert (await run_job(api, kind)).scores
    assert [request["gpu"]["id"] for request in api.made] == ["NVIDIA A40"]


async def test_a_request_that_every_rung_refuses_is_reported_in_runpods_words(api):
    api.script["create"] = [problem(400, "The disk is too large.")] * 99
    assert "The disk is too large." in (await run_job(api, wait_minutes=2)).fault.message


@pytest.mark.parametrize("kind, status", [("rest", 402), ("rest", 422), ("sdk", 402)])
async def test_no_balance_and_a_bad_request_are_not_retried(api, kind, status):
    api.script["create"] = [problem(status, "Your account balance is too low: " + "c2VjcmV0" * 20)] * 9
    fault = (await run_job(api, kind)).fault
    assert (fault.kind, "balance is too low: [secret]" in fault.message) == ("infrastructure", True)
    assert len(api.script["create"]) == 8


@with_both_apis
async def test_a_wrong_key_is_reported_without_being_shown(api, kind, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    (api.folder / ".runpod").mkdir()
    (api.folder / ".runpod/config.toml").write_text('[default]\napi_key = "rpa_a_wrong_key"\n')
    message = (await run_job(api, kind)).fault.message
    assert ("401" in message or "Unauthorized" in message) and "rpa_a_wrong_key" not in message
    (api.folder / ".runpod/config.toml").write_text(f'[default]\napi_key = "{KEY}"\n')
    assert (await run_job(api, kind)).scores


def test_a_missing_key_and_a_plain_http_address_are_refused_at_once(api, lab, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    assert "set RUNPOD_API_KEY" in lab.json("worker", "--once", "--provider", "runpod", code=2)["error"]
    plain = ("--set", "provider.base_url=http://example.invalid")
    assert "https://" in lab.json("config", "show", "--set", "provider.type=runpod", *plain, code=2)["error"]


@pytest.mark.parametrize("operation", ["offers", "create", "list", "delete"])
async def test_retry_after_is_honoured(api, operation):
    api.script[operation] = [problem(429, Retry_After=60)]
    assert (await run_job(api)).scores
    first = next(index for index, call in enumerate(api.calls) if call[0] == operation)
    assert api.calls[first + 1][1] - api.calls[first][1] >= 60 / SPEED
    assert len(api.made) == 1


@pytest.mark.parametrize("header, seconds", [("date", 600), ("soon", 30), ("-5", 30), ("", 30)])
async def test_retry_after_may_be_a_date_and_an_invalid_value_means_30_seconds(api, header, seconds):
    if header == "date":
        header = email.utils.formatdate(time.time() + seconds, usegmt=True)
    api.script["list"] = [problem(429, Retry_After=header)]
    backend = make_provider(api).backend()
    with pytest.raises(Throttled) as raised:
        await backend.list()
    await backend.close()
    assert raised.value.seconds == pytest.approx(seconds, abs=10)


@pytest.mark.parametrize("kind, ending", [("rest", "502"), ("rest", "hang up"), ("rest", "time out"), ("sdk", "502")])
async def test_a_create_that_fails_yet_made_a_pod_is_found_by_its_name(api, kind, ending, monkeypatch):
    def create_and_fail(create):
        create()
        time.sleep(3 if ending == "time out" else 0)
        return problem(502) if ending == "502" else None

    monkeypatch.setattr(rest, "REQUEST_SECONDS", 2)
    api.script["create"] = [create_and_fail]
    assert (await run_job(api, kind)).scores
    assert len(api.made) == 1


async def test_a_pod_that_appears_long_after_it_was_given_up_is_deleted(api):
    postponed = []

    def postpone(create):
        postponed.append(create)
        return problem(504)

    api.script["create"] = [postpone]

    async def appear():
        postponed[0]()
        await eventually(lambda: "pod2" not in api.pods)

    assert (await run_job(api, before_closing=appear)).scores
    assert len(api.made) == 2


async def test_an_id_for_a_pod_that_never_appears_is_given_up(api):
    def create_and_lose(create):
        reply = create()
        api.pods.clear()
        return reply

    api.script["create"] = [create_and_lose]
    assert (await run_job(api)).scores
    assert len(api.made) == 2


@pytest.mark.parametrize(
    "change",
    [{"ssh": {"proxy": None, "direct": None}}, {"status": "EXITED"}, {"cost": 3.0}],
    ids=["stalled", "exited", "expensive"],
)
async def test_a_pod_that_stalls_stops_or_costs_too_much_is_deleted_and_replaced(api, change):
    api.on_boot = lambda pod: pod.update(change if pod["id"] == "pod1" else {})
    ladder = [{"gpu": "NVIDIA A40", "max_usd_per_hour": 1}]
    assert (await run_job(api, connect_minutes=3, ladder=ladder)).scores
    assert len(api.made) == 2


@pytest.mark.parametrize("kind, reply", [("rest", (204, None, {})), ("rest", problem(500)), ("sdk", problem(429))])
async def test_a_delete_counts_only_once_a_listing_confirms_it(api, kind, reply):
    api.script["delete"] = [reply] * 2
    assert (await run_job(api, kind)).scores
    assert [call[0] for call in api.calls].count("delete") == 3


async def test_our_pod_is_found_on_a_later_page_and_no_other_is_touched(api):
    for name in ("notebook", "trainwright-of-another-home", "trainwright-0123456789abcdef"):
        defaults = {"image": "i", "args": "", "disk": 1, "ports": [], "env": {}, "cloud": "SECURE"}
        api.create({"name": name, "gpu": {"id": "NVIDIA A40", "count": 1}, **defaults})
    assert (await run_job(api)).scores
    assert (len(api.made), [call[0] for call in api.calls].count("delete")) == (4, 1)


async def test_one_listing_that_omits_a_pod_or_fails_does_not_lose_it(api):
    api.script["list"] = [lambda normal: normal()] * 2 + [(200, {"pods": []}, {}), problem(503)]
    assert (await run_job(api)).scores
    assert len(api.made) == 1


def test_doctor_finds_a_missing_key_and_neither_calls_runpod_nor_makes_a_home(lab, api, monkeypatch):
    doctor = ("doctor", "--set", "provider.type=runpod")
    assert lab.json(*doctor)["ok"]
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.setenv("HOME", str(lab.folder))
    (failed,) = (check for check in lab.json(*doctor, code=1)["checks"] if not check["ok"])
    assert failed["name"] == "provider" and "RUNPOD_API_KEY" in failed["detail"]
    assert not api.calls and not lab.home.exists()


@pytest.mark.parametrize("name", ["apikey", "apiKey"])
async def test_the_key_that_runpodctl_stored_is_found(api, monkeypatch, name):
    monkeypatch.delenv("RUNPOD_API_KEY")
    (api.folder / ".runpod").mkdir()
    (api.folder / ".runpod/config.toml").write_text(f'{name} = "{KEY}"\napiurl = "unused"\n')
    assert (await run_job(api)).scores


@pytest.mark.parametrize("gpus", [1, 2])
async def test_the_default_ladder_rents_only_the_gpus_that_the_trainer_uses(api, gpus):
    task = (await asyncio.to_thread(bundle)).task
    assert (await make_provider(api).quote(task, gpus)).gpu == f"{gpus}x NVIDIA RTX A5000"


def test_doctor_with_a_config_lists_every_problem_at_once_and_rents_nothing(lab, api):
    api.sold_out = ("NVIDIA RTX A5000", "NVIDIA A40")
    (lab.folder / "large.toml").write_text("family = 'triage'\n[limits]\ngpu_memory_gb = 80\n")
    settings = ("provider.type=runpod", "outer.type=repeater", "outer.held_out=['large.toml']")
    checks = lab.json("doctor", "--config", "trainwright.toml", *(f"--set={each}" for each in settings), code=1)
    small, large, folder = (check["detail"] for check in checks["checks"] if not check["ok"])
    assert "1x NVIDIA A40 at $0.49 an hour, out of stock" in small and "add other rungs" in small
    assert "needs 1 GPUs of 80 GB: 1x NVIDIA RTX A5000 has 24 GB each" in large
    assert "use a Hugging Face id" in folder
    assert not api.made and not lab.home.exists() and not list(lab.folder.glob(".doctor-*"))


def test_train_rents_nothing_if_a_later_task_could_not_run(lab, api):
    (lab.folder / "task.toml").write_text("family = 'calc_chain'")
    (lab.folder / "large.toml").write_text("family = 'triage'\n[limits]\ngpu_memory_gb = 80\n")
    train = ("train", "--outer", "repeater", "--provider", "runpod", "--set", "outer.held_out=['large.toml']")
    assert "no rung of provider.ladder suits triage" in lab.json(*train, code=2)["error"]
    assert not api.made


@pytest.mark.parametrize("sends_token", [False, True])
def test_a_gated_model_needs_the_token_on_a_pod(monkeypatch, sends_token):
    class GatedHub(LoopbackServer):
        def handle(self, request):
            return 401, {}, {"X_Error_Code": "GatedRepo"}

    job = bundle()
    with GatedHub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        problems = [check.detail for check in check_remote_access([job], sends_token=sends_token)]
    assert ["provider.send_hf_token" in problem for problem in problems] == ([] if sends_token else [True])
