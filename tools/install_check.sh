#!/usr/bin/env bash
# Installs the committed tree from a wheel, an sdist and a git URL, and runs train, detect and bench with each
# installation outside the checkout.
# Usage: tools/install_check.sh PYTHON, where PYTHON is an interpreter with KCPNet's dependencies and `build`.
set -euo pipefail
python=$(realpath -s "$(command -v "$1")")
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
git clone --quiet "$(dirname "$0")/.." "$temp_directory/clone"
cd "$temp_directory"

kcpnet() { PYTHONPATH="$temp_directory/site" site/bin/kcpnet "$@"; }

"$python" -m build --outdir dist clone > build.log
for source in dist/*.whl dist/*.tar.gz "git+file://$temp_directory/clone"; do
  rm -rf site run
  "$python" -m pip install --quiet --no-deps --no-cache-dir --target site "$source"
  kcpnet env > env.log
  grep -F "in $temp_directory/site/kcpnet" env.log
  grep '^kernel  *CPU' env.log
  PYTHONPATH="$temp_directory/site" "$python" -c '
from pathlib import Path
from kcpnet.data.synthesis.demo_scenes import write_demo_dataset
write_demo_dataset(Path("data"), {"train": 4, "val": 2})'
  kcpnet train --data data --init infrared SOLVER.MAX_ITER 2 OUTPUT_DIR run > train.log
  kcpnet detect data/JPEGImages --weights run/model.safetensors --out detections
  kcpnet bench --sweep image_size --seconds 0.01 | tail -n 1
  echo "$source passed"
done
