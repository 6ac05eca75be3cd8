#!/usr/bin/env bash
# Runs the Python tests on the oldest versions that mpx takes: Python 3.10, with PyTorch 2.8 for the
# package and 2.14 for the backend. It installs a wheel, and checks that PyTorch is left as it was.
#
#   scripts/oldest.sh [PYTHON]    a Python 3.10; by default python3.10
#
# MPX_WHEEL names a wheel to take, in place of building one.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${1:-python3.10}
[[ $("$python" -V) == 'Python 3.10.'* ]] || { echo "oldest.sh: $python is not Python 3.10" >&2 && exit 2; }
[[ -n ${MPX_WHEEL-} ]] || "$root/scripts/wheel.sh" "$python"
# shellcheck disable=SC2012 # The newest one.
wheel=$(realpath "${MPX_WHEEL:-$(ls -t "$root"/dist/*-cp310-*.whl | head -n 1)}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 MPX_TIMEOUT=120

# install VERSION
install() {
  "$python" -m venv --clear venv
  venv/bin/pip install --quiet --disable-pip-version-check "torch==$1.*" pytest ml_dtypes en_dtypes
  venv/bin/pip install --quiet --disable-pip-version-check "${wheel}[torch]"
  venv/bin/python -c "import torch; assert torch.__version__.startswith('$1.'), torch.__version__"
}

on_ranks() { venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$@"; }

install 2.8
on_ranks 2 -m pytest -q -x -rs "$root/tests/python/ranks"
echo pass >script.py
if venv/bin/python -m mpx.run script.py 2>errors; then exit 1; fi
grep 'needs PyTorch 2.14 or later' errors

install 2.14
MPX_RANKS_PER_HOST=2 on_ranks 3 -m pytest -q -x -rs "$root/tests/python/backend"
echo "oldest: passed"
