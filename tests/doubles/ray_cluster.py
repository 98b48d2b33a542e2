"""Runs a command beside a Ray cluster of a head and three nodes, in a network namespace that has only loopback.

Ray reports usage and contacts cloud metadata addresses however it is configured, so it must run only in there.
Creating the file `lose-NODE` in the current folder kills that node.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

NODES = ("first", "second", "third")
CLIENT_PORT = 10001


def isolated(*command):
    """Wrap a command in a network namespace, and in a process namespace so that nothing outlives it."""
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        namespaces.insert(0, "--map-root-user")
    return ["unshare", *namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


def can_isolate():
    try:
        return subprocess.run(isolated("true"), capture_output=True).returncode == 0
    except OSError:
        return False


def main(command):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    from ray.cluster_utils import Cluster

    small_store = {"object_store_memory": 100 * 2**20}
    head = {"num_cpus": 0, "include_dashboard": False, "ray_client_server_port": CLIENT_PORT, **small_store}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {
        name: cluster.add_node(num_cpus=1, num_gpus=1, resources={name: 1}, env_vars={"NODE": name}, **small_store)
        for name in NODES
    }
    process = subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": cluster.address})
    while process.poll() is None:
        for name in [name for name in nodes if Path(f"lose-{name}").exists()]:
            cluster.remove_node(nodes.pop(name), allow_graceful=False)
        time.sleep(0.1)
    os._exit(process.returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
