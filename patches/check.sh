#!/usr/bin/env bash
# Applies the series to a copy of a DeepSpeed clone, and runs DeepSpeed's formatters and its test harness there.
# `make test-upstream CLONE=PATH` calls this with the tools on the PATH.
set -euo pipefail
clone=${1:?Give a clone of DeepSpeed: make test-upstream CLONE=PATH}
shift
patches=$(cd "$(dirname "$0")" && pwd)
copy=$patches/../build/upstream/DeepSpeed

rm -rf "$copy"
git clone -q --shared "$clone" "$copy"
cd "$copy"
git apply --index "$patches"/*.patch
mapfile -t changed < <(git diff --cached --name-only)
mapfile -t sources < <(git diff --cached --name-only -- '*.py')
mapfile -t tests < <(git diff --cached --name-only --relative=tests)

# The hooks of DeepSpeed's .pre-commit-config.yaml that apply to Python and Markdown files.
git diff --cached --check
yapf --diff --parallel "${sources[@]}"
flake8 --config=.flake8 "${sources[@]}"
codespell --ignore-regex='\\n' --ignore-words-list=youn,unsupport,noe,cann "${changed[@]}"
python scripts/check-license.py "${sources[@]}"
python scripts/check-torchcuda.py "${changed[@]}"
mapfile -t outside_comm < <(git diff --cached --name-only -- . ':!deepspeed/comm')
python scripts/check-torchdist.py "${outside_comm[@]}"

# On a CPU, the harness skips a test that needs more ranks than LOCAL_SIZE.
cd tests
LOCAL_SIZE=2 GLOO_SOCKET_IFNAME=lo PYTHONPATH=$copy PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest "$@" "${tests[@]}"
