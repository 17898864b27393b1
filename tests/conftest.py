import os
import shutil

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.pop("DPBENCH_DATA", None)
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import sys
import tempfile

import pytest
import torch
from hypothesis import settings

import miniatures
from dpbench.cli import main

STATE = tempfile.TemporaryDirectory()  # before any process is started, since all of them must see it
os.environ["XDG_STATE_HOME"] = STATE.name

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny checkpoints with tokenizers, and a data_dir with a few rows of every task."""
    return miniatures.write_folders(tmp_path_factory.mktemp("folders"))


@pytest.fixture
def dpbench(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dpbench", *map(str, arguments)])
        capfd.readouterr()
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        return code, *capfd.readouterr()

    return run
