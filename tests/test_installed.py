"""The package outside its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def output(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_with_its_own_configs_and_the_users(tmp_path, way):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("dpbench", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        output(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            output(*git, *step)
        package = f"git+{source.as_uri()}"
    output(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    shutil.rmtree(source)

    for name, text in {
        "model/tiny.yaml": "name: tiny\nshape: {model_type: gpt2, n_layer: 1, n_embd: 8, n_head: 1, vocab_size: 99}",
        "experiment/short.yaml": "# @package _global_\nseq_len: 7\nsteps: 1",
    }.items():
        (work / "mine" / name).parent.mkdir(parents=True)
        (work / "mine" / name).write_text(text)
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = output(sys.executable, "-c", "from dpbench.cli.commands import CONF; print(CONF)", **options)
    assert Path(where.strip()) == site.resolve() / "dpbench/conf"
    assert "tiny, vgg16" in output(site / "bin/dpbench", "list", "--config-dir", "mine", "model", **options)
    table = output(
        site / "bin/dpbench", "--config-dir=mine", "model=tiny", "experiment=short", "mech=bitfit", **options
    )
    assert "tiny, synthetic, tuning bitfit, batch 8, 7 tokens" in table and "not private" in table
