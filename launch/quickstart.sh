#!/usr/bin/env bash
# Installs, then trains, evaluates and exports a model on the bundled MNIST sample.
set -euo pipefail
source "$(dirname "$0")/install.sh"

python -m thermometer_tf.train --dataset=mnist_sample --model_dir=runs/quickstart
python -m thermometer_tf.eval --model_dir=runs/quickstart --num_examples=200 \
  --output=runs/quickstart/report.json
python -m thermometer_tf.export --model_dir=runs/quickstart \
  --export_dir=runs/quickstart/saved_model --overwrite
