#!/usr/bin/env bash
# One worker of several. Run it on every host with that host's index; worker 0 is the chief.
#   launch/multi_host.sh host0:2222,host1:2222 0 train --dataset=cifar10 --model_dir=/shared/run
# When one worker dies the others fail too. Each is then started again, up to RESTARTS times, and
# together they resume from the last checkpoint.
set -uo pipefail
usage="usage: multi_host.sh HOST:PORT,HOST:PORT... INDEX train|eval [FLAGS]"
python=${PYTHON:-python}
binary=${3:?$usage}
TF_CONFIG=$("$python" -c '
import json, sys
task = {"type": "worker", "index": int(sys.argv[2])}
print(json.dumps({"cluster": {"worker": sys.argv[1].split(",")}, "task": task}))' "$1" "$2") || exit
export TF_CONFIG

stopping=
trap 'stopping=1; kill -TERM "$worker" 2>/dev/null' TERM INT
for ((attempt = 0; attempt <= ${RESTARTS:-3}; attempt++)); do
  "$python" -m "thermometer_tf.$binary" --strategy=multi_worker "${@:4}" &
  worker=$!
  wait "$worker"
  status=$?
  if [ -n "$stopping" ]; then
    wait "$worker" # The signal ended the first wait, and the worker is still saving.
    exit
  fi
  # 130 and 143: a worker was asked to stop, and all of them saved.
  case $status in 0 | 130 | 143) break ;; esac
done
exit "$status"
