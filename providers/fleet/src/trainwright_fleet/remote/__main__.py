"""A kit's entry point: `python3 KIT ROOT COMMAND [ARGUMENT ...]`.

`node_daemon.py` and `shared_host.py` document the commands. Exit status 3 means that this machine is unusable, and
standard error then gives the reason.
"""

import json
import sys
from pathlib import Path

from .node_daemon import UNUSABLE_HOST_STATUS, UnusableHost
from .shared_host import SharedHost


def main(kit: str, root: str, command: str, *arguments: str) -> None:
    try:
        daemon = SharedHost(Path(kit).absolute(), Path(root).absolute())
        answer = getattr(daemon, command)(*arguments)
    except (UnusableHost, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(UNUSABLE_HOST_STATUS)
    if command not in ("pack", "read_checkpoint"):
        print(json.dumps(answer))
