#!/usr/bin/env bash
# Installs every package into .venv for development, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

[ -x .venv/bin/pip ] || python3 -m venv .venv
wanted=$(find . -name pyproject.toml -not -path './.venv/*' -print0 | sort -z | xargs -0 cat requirements-dev.txt | cksum)
if [ "$wanted" != "$(cat .venv/installed 2>/dev/null)" ] || .venv/bin/pip show --quiet trainwright 2>/dev/null; then
    # `pip install .` leaves copies of the packages, and the tests must see the checkout.
    .venv/bin/pip uninstall --quiet --yes trainwright 2>/dev/null
    .venv/bin/pip install --quiet "$(grep -o 'uv==[0-9.]*' pyproject.toml)"
    # uv is many times faster than pip, but only pip knows of a CPU build of torch that this machine may have.
    .venv/bin/pip download --quiet --no-deps --dest .venv/wheels "$(grep -o 'torch==[0-9.]*' pyproject.toml)"
    .venv/bin/uv pip install --quiet --python .venv --no-sources --find-links .venv/wheels --group dev -r requirements-dev.txt
    echo "$wanted" > .venv/installed
fi
unset PYTHONDONTWRITEBYTECODE # The tests start Python thousands of times.
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
