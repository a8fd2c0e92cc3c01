#!/usr/bin/env bash
# Installs, then trains, evaluates and exports a model on the bundled MNIST sample.
set -euo pipefail
source "$(dirname "$0")/install.sh"

python -m thermometer_tf.train --dataset=mnist_sample --model_dir=runs/quickstart \
  --training=certified --model=ibp-8 --epochs=15 --batch_size=64
python -m thermometer_tf.eval --model_dir=runs/quickstart \
  --output=runs/quickstart/report.json,runs/quickstart/report.html
python -m thermometer_tf.export --model_dir=runs/quickstart \
  --export_dir=runs/quickstart/saved_model --overwrite
