import logging
import runpy
import sys

import helpers
import pytest


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bars_file(tmp_path_factory):
    return helpers.write_bars(tmp_path_factory.mktemp("data") / "bars.npz")


@pytest.fixture(scope="session")
def run_dir(tmp_path_factory, bars_file):
    """A finished adversarial run of 40 steps. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "bars"
    helpers.fit(helpers.settings(bars_file, epochs=8), folder)
    return folder


@pytest.fixture
def binary(monkeypatch, capsys):
    """Runs a binary in this process, and returns its exit code or error line, and its output."""

    def call(name, *arguments):
        logger = logging.getLogger("thermometer_tf")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            with pytest.raises(SystemExit) as stop:
                runpy.run_module(f"thermometer_tf.{name}", run_name="__main__")
        finally:
            logger.handlers, logger.propagate = [], True
        return stop.value.code, capsys.readouterr().out

    return call
