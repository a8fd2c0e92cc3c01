"""Replicas, workers on loopback, XLA, and a mock TPU."""

import json
import runpy
import socket
import time
from unittest import mock

import helpers
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from thermometer_tf.attacks.attacker import Attacker
from thermometer_tf.attacks.losses import margin
from thermometer_tf.bounds.prover import Prover
from thermometer_tf.errors import UserError
from thermometer_tf.runs.checkpoints import Checkpoints
from thermometer_tf.runtime import devices
from thermometer_tf.runtime.placement import Placement
from thermometer_tf.settings import names
from thermometer_tf.threat import ball


def workers(binary, *flags):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)
    ]
    return [
        helpers.start("-m", f"thermometer_tf.{binary}", *flags, env={"TF_CONFIG": c})
        for c in configs
    ]


def succeed(processes):
    try:
        results = [helpers.finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [status for status, _ in results] == [0, 0], results
    return [output for _, output in results]


def test_two_logical_devices(bars_file):
    status, output = helpers.finish(
        helpers.start(helpers.ROOT / "tests" / "two_replicas.py", bars_file)
    )
    assert status == 0, output


def test_two_workers_train_survive_a_kill_and_evaluate(bars_file, tmp_path):
    flags = [*helpers.flags(helpers.settings(bars_file, epochs=40)), "--checkpoint_steps=10"]
    succeed(workers("train", *flags, "--model_dir=whole"))
    chief, other = workers("train", *flags, "--model_dir=broken")
    store = Checkpoints(tmp_path / "broken")
    try:
        while not store.steps() and chief.poll() is None:
            time.sleep(0.005)
        other.kill()
        assert helpers.finish(chief)[0] != 0
    finally:
        other.kill()
        other.wait()
    assert all(
        "Resuming at step" in output
        for output in succeed(workers("train", *flags, "--model_dir=broken"))
    )
    helpers.assert_same_arrays(store.read().weights, Checkpoints(tmp_path / "whole").read().weights)

    quick = [
        "--budget=quick",
        "--nodiagnostics",
        "--num_examples=7",
        "--batch_size=4",
        "--epsilon=0.2",
    ]
    outputs = succeed(workers("eval", "--model_dir=broken", "--output=r.json", *quick))
    assert ["Worst case" in output for output in outputs] == [True, False]
    assert json.loads((tmp_path / "r.json").read_text())["examples"] == 7


@pytest.mark.parametrize("name", names.ATTACKS)
def test_every_attack_compiles_under_xla_and_agrees(name):
    """XLA draws other random numbers, so both must reach a linear model's one optimum."""
    model = helpers.model(
        "quantized", (2, 2, 1), layers=lambda: [helpers.L.Flatten(), helpers.L.Dense(2)]
    )
    pixels, labels = helpers.images(7, (2, 2, 1)), np.zeros(7, np.int32)
    steps = 400 if name in ("noise", "square") else 30
    found = [
        Attacker(model, Placement(jit=jit, batch_size=4))(
            name, pixels, labels, epsilon=0.06, steps=steps, seed=0
        )
        for jit in (False, True)
    ]
    assert ball.contains(pixels, found[1], 0.06).all()
    if name != "lspga_paper":
        np.testing.assert_allclose(*(margin(model(images), labels) for images in found), atol=1e-5)


def test_proofs_stay_on_the_host_whatever_the_placement():
    model, pixels = helpers.model(), helpers.images(30)
    labels = helpers.predicted(model, pixels).astype(np.int32)
    plain, compiled = (
        Prover(model, Placement(jit=jit, batch_size=16))(pixels, labels, 0.05)
        for jit in (False, True)
    )
    assert plain.any() and plain.tolist() == compiled.tolist()
    on_tpu = Placement(type("TPUStrategyV2", (), {})(), jit=True).on_host()
    assert on_tpu == Placement(device="/CPU:0")


@pytest.fixture
def tpu(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    return calls


def test_tpu_set_up(tpu):
    placement = helpers.placement(strategy="tpu", tpu="pod", precision="auto")
    assert [call[0] for call in tpu.mock_calls] == ["resolver", "connect", "initialize", "strategy"]
    tpu.resolver.assert_called_once_with(tpu="pod")
    assert (placement.strategy, placement.dtype, placement.jit) == (
        tpu.strategy.return_value,
        tf.bfloat16,
        True,
    )
    tpu.resolver.side_effect = ValueError("none")
    with pytest.raises(UserError, match="No TPU"):
        helpers.placement(strategy="tpu")


def test_auto_on_one_device_needs_no_strategy_and_never_looks_for_a_tpu(tpu):
    assert helpers.placement().strategy is tf.distribute.get_strategy()
    assert not tpu.mock_calls


def test_auto_precision_is_never_emulated(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    cpu = mock.Mock()
    monkeypatch.setattr(devices.epath, "Path", lambda path: cpu)
    for flags, dtype in (("avx2 avx512f", tf.float32), ("avx512f avx512_bf16", tf.bfloat16)):
        cpu.read_text.return_value = flags
        assert devices.pick_dtype("auto") == dtype
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert devices.pick_dtype("auto") == tf.float32


@pytest.mark.parametrize(("is_on", "chosen"), [(False, None), (True, None), (False, "0")])
def test_a_late_import_says_if_onednn_is_off(is_on, chosen, monkeypatch, caplog):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(_pywrap_util_port, "IsMklEnabled", lambda: is_on)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", chosen or "")
    if not chosen:
        monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    runpy.run_path(helpers.ROOT / "thermometer_tf/__init__.py", run_name="thermometer_tf")
    assert ("oneDNN off" in caplog.text) == (not is_on and not chosen)
