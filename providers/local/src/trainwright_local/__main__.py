"""The entry point of a runner process. Its argument is the descriptor of the socket on which jobs arrive."""

import sys

from trainwright_local.runner import serve

if __name__ == "__main__":
    serve(int(sys.argv[1]))
