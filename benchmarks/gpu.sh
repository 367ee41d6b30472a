#!/usr/bin/env bash
# Everything that needs a real card, with whichever Python has a CUDA build of torch:
#   PYTHON=python3 benchmarks/gpu.sh
# That Python needs mlcrunch's dependencies, pytest and hypothesis. Nothing is installed.
set -uo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"
export PYTHONPATH="$PWD" CUBLAS_WORKSPACE_CONFIG=:4096:2

nvidia-smi -L || exit 1
timeout 120 "$python" -m pytest -o addopts=--import-mode=importlib -m gpu tests/workunits/test_devices.py
tests=$?
timeout 460 "$python" -m mlcrunch doctor --benchmark --device gpu --seconds 1.5
exit $((tests || $?))
