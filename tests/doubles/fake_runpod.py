"""A fake of Runpod's two APIs: REST v2, and the GraphQL API that the SDK uses.

If Runpod's OpenAPI file is available, every REST request and response is validated against it.
"""

import asyncio
import copy
import json
import os
import re
import shutil
import threading
import time
from pathlib import Path

import jsonschema

from installing import ROOT
from loopback import HOST, LoopbackServer, free_port
from trainwright_prime_rl.processes import ProcessTree

KEY = "rpa_the_accounts_key"
OPENAPI = Path(os.environ.get("RUNPOD_OPENAPI", ROOT.parent / "shared/data/runpod-rest-v2.openapi.json"))
SPEC = json.loads(OPENAPI.read_text()) if OPENAPI.exists() else None
PRICES = {"NVIDIA RTX A5000": 0.27, "NVIDIA A40": 0.49}
NO_STOCK = "There are no longer any instances available with the requested specifications."
PAGE_SIZE = 2


def problem(status, detail="It went wrong.", **headers):
    """Build an error response in the REST API's format."""
    return status, {"title": "Problem", "status": status, "detail": detail}, headers


class FakeRunpod(LoopbackServer):
    """A Runpod account. With `containers`, each pod really runs its command and an sshd, with its disk under `folder`.

    The operations are the methods `offers`, `create`, `list`, `stop` and `delete`. To change how the next calls of one
    behave, put a list in `script[operation]`. Each entry is a response, or a function that returns a response. That
    function's argument is a callable that performs the normal operation. A response of None drops the connection.
    """

    def __init__(self, folder, containers=False):
        super().__init__()
        self.folder = folder
        self.containers = containers
        self.script = {}
        self.pods = {}
        """The pods that exist, by id."""
        self.made = []
        """The request that created each pod."""
        self.calls = []
        """The name and the time of each operation."""
        self.breaches = []
        """A message for each violation of the OpenAPI file."""
        self.pod_keys_work_on = ("rest", "graphql")
        """The APIs that accept a pod's own key in requests about that pod."""
        self.pod_keys_may_delete = True
        """Whether a pod's own key may delete the pod. It may always stop it."""
        self.sold_out = ()
        self.variables = {}
        """Extra environment variables for the containers."""
        self.programs = {}
        """Extra shell scripts for the containers' PATH, by name."""
        self.on_boot = lambda pod: None
        self._process_trees = {}
        self._lock = threading.RLock()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        for pod_id in list(self._process_trees):
            self._stop_container(pod_id)

    def handle(self, request):
        api = "graphql" if "graphql" in request.path else "rest"
        key = request.headers["Authorization"].removeprefix("Bearer ")
        pod_id = _find_pod_id(request)
        is_pod_key = key == f"key-of-{pod_id}" and api in self.pod_keys_work_on
        is_deletion = request.method == "DELETE" or "podTerminate" in str(request.body)
        if key != KEY and not is_pod_key:
            response = problem(401, f"The key {key} is not valid.")
        elif is_pod_key and is_deletion and not self.pod_keys_may_delete:
            response = problem(403) if api == "rest" else _as_graphql(problem(403), None)
        elif api == "graphql":
            response = self._handle_graphql(request.body["query"])
        else:
            response = self._handle_rest(request, pod_id)
        if SPEC and api == "rest" and response is not None:
            status, body, _ = response
            self.check(request.path, request.method, request.body, status, body)
        return response

    def offers(self):
        common = {
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": 24,
            "secure": True,
            "community": False,
            "maxCount": {"secure": 8, "community": 0},
        }
        gpus = [
            {**common, "id": name, "name": name, "price": {"secure": usd, "community": 0}}
            | {"availability": "NONE" if name in self.sold_out else "HIGH"}
            for name, usd in PRICES.items()
        ]
        return 200, {"gpus": gpus}, {}

    def create(self, request):
        with self._lock:
            self.made.append(request)
            pod_id = f"pod{len(self.made)}"
            gpu = {key: request["gpu"][key] for key in ("id", "count")}
            self.pods[pod_id] = {
                **{key: request.get(key) for key in ("name", "image", "args", "disk", "ports", "env", "cloud")},
                **dict.fromkeys(("registry", "dataCenterId", "cudaVersion", "template", "runtime", "startedAt")),
                "id": pod_id,
                "gpu": gpu,
                "cost": PRICES[gpu["id"]] * gpu["count"],
                "status": "PROVISIONING",
                "actions": [],
                "mounts": {},
                "locked": False,
                "globalNetworking": {"enabled": False},
                "ssh": {"proxy": None, "direct": None},
                "createdAt": "2026-01-01T00:00:00Z",
            }
            return 201, dict(self.pods[pod_id]), {}

    def list(self, cursor=None):
        """Return one page of pods. A request for the first page also advances each new pod by one stage."""
        with self._lock:
            if not cursor:
                self._advance_pods()
            remaining = [pod for pod_id, pod in sorted(self.pods.items()) if pod_id > (cursor or "")]
            page = remaining[:PAGE_SIZE]
            has_next = len(remaining) > PAGE_SIZE
            pagination = {"hasNextPage": has_next, "nextCursor": page[-1]["id"] if has_next else None}
            return 200, {"pods": copy.deepcopy(page), "pagination": pagination}, {}

    def delete(self, pod_id):
        self._stop_container(pod_id)
        with self._lock:
            if self.pods.pop(pod_id, None):
                return 204, None, {}
        return problem(404)

    def stop(self, pod_id):
        self.pods[pod_id]["status"] = "EXITED"
        self._stop_container(pod_id)
        return 200, self.pods[pod_id], {}

    def boot(self, pod):
        """Mark a pod as running and give it a new SSH port."""
        address = {"host": HOST, "port": free_port(), "username": "root", "command": "ssh"}
        pod["status"] = "RUNNING"
        pod["ssh"] = {"proxy": None, "direct": address}
        self.on_boot(pod)
        if self.containers and pod["env"]:
            self.start_container(pod)

    def start_container(self, pod):
        """Start or restart a pod's container. Its disk starts empty in both cases."""
        self._stop_container(pod["id"])
        disk = self.folder / pod["id"]
        shutil.rmtree(disk, ignore_errors=True)
        (disk / "bin").mkdir(parents=True)
        sshd = f'exec {shutil.which("sshd")} -p {pod["ssh"]["direct"]["port"]} -oListenAddress={HOST} "$@"'
        for name, body in {"sshd": sshd, **self.programs}.items():
            (disk / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (disk / "bin" / name).chmod(0o755)
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment = {
            **inherited,
            **self.variables,
            **pod["env"],
            "RUNPOD_POD_ID": pod["id"],
            "RUNPOD_API_KEY": f"key-of-{pod['id']}",
            "TRAINWRIGHT_POD": str(disk / "root"),
            "PATH": f"{disk / 'bin'}:{inherited['PATH']}",
        }
        with (disk / "container.log").open("wb") as log:
            self._process_trees[pod["id"]] = ProcessTree(["sh", "-c", pod["args"]], disk, environment, log)

    def check(self, route, method, request, status, response):
        """Validate a request body and a response body against the OpenAPI file, and add violations to `breaches`."""
        operation = SPEC["paths"][re.sub(r"/pod\d+", "/{id}", route)][method.lower()]
        response_spec = operation["responses"].get(str(status), operation["responses"]["default"])
        for spec, body in [(operation.get("requestBody", {}), request), (response_spec, response)]:
            if "$ref" in spec:
                spec = SPEC["components"]["responses"][spec["$ref"].rpartition("/")[2]]
            for content in spec.get("content", {}).values():
                validator = jsonschema.Draft202012Validator({**content["schema"], "components": SPEC["components"]})
                self.breaches += [f"{method} {route}: {error.message}" for error in validator.iter_errors(body)]

    def _perform(self, operation, *arguments):
        """Record a call, then perform the operation or follow the next entry of its script."""

        def normal():
            return getattr(self, operation)(*arguments)

        with self._lock:
            self.calls.append((operation, time.monotonic()))
            is_scripted = bool(self.script.get(operation))
            entry = self.script[operation].pop(0) if is_scripted else None
        if not is_scripted:
            return normal()
        return entry(normal) if callable(entry) else entry

    def _advance_pods(self):
        """Take new pods through Runpod's stages: no runtime, then an empty runtime, then an address."""
        for pod in self.pods.values():
            if pod["status"] == "STARTING":
                self.boot(pod)
            elif pod["status"] == "PROVISIONING":
                pod |= {"status": "STARTING", "runtime": {}}

    def _stop_container(self, pod_id):
        if tree := self._process_trees.pop(pod_id, None):
            tree.__exit__()

    def _handle_rest(self, request, pod_id):
        if request.path.endswith("/action"):
            return self._perform(request.body["action"], pod_id)
        if request.method == "POST":
            return self._perform("create", request.body)
        if request.method == "DELETE":
            return self._perform("delete", pod_id)
        if request.path == "/v2/pods":
            return self._perform("list", *request.query.get("cursor", []))
        return self._perform("offers")

    def _handle_graphql(self, query):
        def field(name):
            return re.search(rf'\b{name}: "?([^",]*)', query)[1]

        if "gpuTypes" in query:
            gpus = [
                {"id": name, "memoryInGb": 24, "secureCloud": True, "securePrice": usd, "communityCloud": False}
                for name, usd in PRICES.items()
                if "input" not in query or name == field("id")
            ]
            return 200, {"data": {"gpuTypes": gpus}}, {}
        if "podTerminate" in query:
            response = self._perform("delete", field("podId"))
            return _as_graphql(response, lambda _: {"podTerminate": None})
        if "podStop" in query:
            return _as_graphql(self._perform("stop", field("podId")), lambda pod: {"podStop": {"id": pod["id"]}})
        if "myself" in query:
            response = self._perform("list")
            return _as_graphql(response, lambda _: {"myself": {"pods": list(map(_graphql_pod, self.pods.values()))}})
        request = {
            "name": field("name"),
            "args": json.loads(re.search(r'dockerArgs: ("(?:[^"\\]|\\.)*"),', query)[1]),
            "env": dict(re.findall(r'key: "(\w+)", value: "([^"\\]*)" }', query)),
            "gpu": {"id": field("gpuTypeId"), "count": int(field("gpuCount"))},
        }
        response = self._perform("create", request)
        return _as_graphql(response, lambda pod: {"podFindAndDeployOnDemand": {"id": pod["id"]}})


def _find_pod_id(request):
    """Return the first pod id in a request's path or body, or "" if there is none."""
    match = re.search(r"pod\d+", request.path + json.dumps(request.body))
    return match[0] if match else ""


def _as_graphql(response, make_data):
    """Convert a REST response to a GraphQL one. `make_data` builds the `data` field from a successful body."""
    status, body, headers = response
    if status == 429:
        return 429, {"message": "Too many requests"}, headers
    if status >= 300:
        return 200, {"errors": [{"message": body["detail"]}]}, {}
    return 200, {"data": make_data(body)}, {}


def _graphql_pod(pod):
    runtime = pod["runtime"]
    if direct := pod["ssh"]["direct"]:
        runtime = {
            "ports": [{"ip": direct["host"], "isIpPublic": True, "privatePort": 22, "publicPort": direct["port"]}]
        }
    status = "EXITED" if pod["status"] == "EXITED" else "RUNNING"
    return {"id": pod["id"], "name": pod["name"], "costPerHr": pod["cost"], "desiredStatus": status, "runtime": runtime}


class FastClock:
    """A clock that runs `speed` times as fast as real time."""

    def __init__(self, speed):
        self._speed = speed
        self._start = time.time()

    def now(self):
        return self._start + (time.time() - self._start) * self._speed

    async def sleep(self, seconds):
        await asyncio.sleep(seconds / self._speed)
