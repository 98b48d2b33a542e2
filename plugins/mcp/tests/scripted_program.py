"""A stand-in for a coding agent's program. Each argument is one step, and its results go to standard output."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def connect():
    config = json.loads(Path(os.environ["TRAINWRIGHT_MCP_CONFIG"]).read_text())["mcpServers"]["trainwright"]
    server = subprocess.Popen([config["command"], *config["args"]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    client = {"name": "script", "version": "1"}
    request(server, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
    server.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
    request(server, "tools/list")
    return server


def request(server, method, **params):
    server.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n")
    server.stdin.flush()
    return json.loads(server.stdout.readline())["result"]


def readable(path):
    try:
        return bool(Path(path).read_bytes())
    except OSError:
        return False


for step in sys.argv[1:]:
    action, _, value = step.partition(" ")
    if action == "connect":
        server = connect()
    elif action == "call":
        print(request(server, "tools/call", name=value)["content"][0]["text"], flush=True)
    elif action == "say":
        print(value, flush=True)
    elif action == "variable":
        print(os.environ.get(value), flush=True)
    elif action == "read":
        print(readable(value), flush=True)
    elif action == "detach":  # The shell ends at once, and leaves a child of another session that ignores SIGTERM.
        sleeper = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(300)"
        shell = ["sh", "-c", '"$@" &', "sh", sys.executable, "-c", sleeper, value]
        subprocess.Popen(shell, start_new_session=True, stdout=subprocess.PIPE).stdout.readline()
    elif action == "hang":
        time.sleep(300)
    elif action == "exit":
        sys.exit(int(value))
