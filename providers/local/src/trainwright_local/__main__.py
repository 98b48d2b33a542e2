"""A runner's process."""

import sys

from trainwright_local.runner import serve

if __name__ == "__main__":
    serve(int(sys.argv[1]))
