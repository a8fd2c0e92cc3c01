"""Kills a run 20 times at random, and compares its end with an unbroken run's.

python -m benchmarks.kills

The run saves after every step, so that many of the kills land in a save.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from thermometer_tf.runs.checkpoints import Checkpoints

_KILLS = 20
_FLAGS = (
    "--dataset=mnist_sample --model=cnn --dropout=0.2 --augment=digits --attack_steps=1 "
    "--batch_size=8 --train_steps=120 --validation_examples=1"
)


def start(folder: Path, *flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "thermometer_tf.train", f"--model_dir={folder}", *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*command, *_FLAGS.split()], **quiet)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        whole, broken = Path(root, "whole"), Path(root, "broken")
        store, mid_save = Checkpoints(broken), 0
        for kill in range(1, _KILLS + 1):
            before, process = store.steps()[-1:], start(broken, "--checkpoint_steps=1")
            while store.steps()[-1:] == before and process.poll() is None:
                time.sleep(0.02)
            time.sleep(random.uniform(0, 0.4))
            if process.poll() is not None:
                raise SystemExit(f"The run ended with status {process.returncode} before a kill.")
            process.kill()
            process.wait()
            mid_save += any(broken.glob("checkpoints/*.partial"))
            print(f"Kill {kill}: the run reopens at step {store.resume().step}.", flush=True)
        if start(broken).wait() or start(whole).wait():
            raise SystemExit("A run failed.")
        expected, found = Checkpoints(whole).resume(), store.resume()
        for name, array in expected.state.items():
            np.testing.assert_array_equal(found.state[name], array, err_msg=name)
        print(f"Equal bit for bit after {_KILLS} kills; {mid_save} left a half-written file.")


if __name__ == "__main__":
    main()
