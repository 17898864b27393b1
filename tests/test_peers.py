import sys
from dataclasses import asdict
from importlib.util import find_spec

import pytest
import torch

import miniatures
from dpbench.jobs import passes
from dpbench.jobs.bench import Bench
from dpbench.peers import engines
from dpbench.peers.packages import package_of
from dpbench.report.leads import leads
from reference import trainable

pytestmark = pytest.mark.filterwarnings("ignore")
FASTDP = pytest.param("fastdp", marks=pytest.mark.skipif(not find_spec("fastDP"), reason="fastDP is not on PyPI"))
PEERS = ["torch", "opacus", "opacus-ghost", FASTDP]


def settings(folders, model, *overrides):
    return miniatures.settings(f"model={getattr(folders, model)}", f"data_dir={folders.data}", "steps=1", *overrides)


@pytest.mark.parametrize(
    ("model", "task"),
    [("gpt2", "e2e"), ("vit", "cifar10 image_size=16")]
    + [(model, task) for model in ("bert", "roberta") for task in ("sst2", "qnli task.head=true")],
)
def test_the_peers_loss_is_ours(folders, model, task):
    bench = Bench(settings(folders, model, *f"task={task}".split()))
    module, batch = bench.network.module.eval(), bench.examples.collate(bench.indices)
    stock, own = bench.workload.task.stock_loss(module, batch), bench.workload.task.loss(module, batch)
    torch.testing.assert_close(own, stock)
    gradients = [torch.autograd.grad(each.sum(), trainable(module), materialize_grads=True) for each in (own, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("engine", PEERS)
@pytest.mark.parametrize("mech", ["full", "lora", "bitfit"])
def test_a_peer_makes_our_update_from_padded_micro_batches(folders, engine, mech):
    options = ["task=sst2", "task.head=true", "noise=none", "micro_batch_tokens=40", "optimizer.lr=1e-12"]
    chosen = settings(folders, "roberta", f"engine={engine}", f"mech={mech}", *options)
    sums = []
    for peer in (False, True):
        bench = Bench(chosen)
        model = bench.network.module
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0
        parameters = trainable(model)
        run = bench.peer(model) if peer else bench.own(engine != "torch")
        run()
        run()
        sums.append(torch.cat([each.grad.flatten() for each in parameters]) / (8 if peer else 1))
    assert (sums[0] - sums[1]).norm() < 2e-3 * sums[0].norm()


def test_a_fastdp_that_scripts_its_functions_imports(tmp_path, monkeypatch):
    (tmp_path / "fastDP.py").write_text("import torch\n@torch.jit.script\ndef twice(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "fastDP", None)  # so that the entry is put back afterwards
    del sys.modules["fastDP"]
    assert package_of("fastdp").twice(torch.tensor(3)) == 6


@pytest.mark.parametrize("engine", PEERS)
def test_the_peers_are_set_up_right_for_convolutions(engine):
    chosen = miniatures.settings("model=convnet", "image_size=8", f"engine={engine}", "steps=1", "precision=bf16")
    assert passes.peer_timing(chosen)["sum_error"] < 1e-4


def test_the_check_passes_a_right_sum_and_shows_a_wrong_one(folders, monkeypatch):
    assert passes.peer_timing(settings(folders, "gpt2", "engine=opacus", "seq_len=9"))["sum_error"] < 1e-4
    chosen = settings(folders, "llama", "engine=opacus", "seq_len=9")
    monkeypatch.setitem(engines.ENGINES, "opacus", engines.stock_torch)
    assert passes.peer_timing(chosen)["sum_error"] > 1


def test_leads_are_over_the_fastest_peer_and_mark_a_wrong_sum():
    def record(engine, batch_size, cpu="a", status="ok", **metrics):
        config = asdict(miniatures.settings(f"engine={engine}", f"batch_size={batch_size}"))
        env = {"hardware": {"gpu": None, "cpu": cpu, "threads": 2}, "code": "c"}
        metrics |= {f"{name}_{end}": value for name, value in metrics.items() for end in ("min", "max")}
        metrics |= {"examples_per_s": 1, "parameters": 1, "peak_share": 0.5, "peak_memory_bytes": 2**30}
        return {"job": "speed", "status": status, "config": config, "env": env, "metrics": metrics}

    text = leads(
        [
            *(record("dpbench", size, speed_ratio=0.9) for size in (2, 4)),
            record("opacus", 2, dpbench_lead=9, sum_error=0),
            record("fastdp", 2, dpbench_lead=2, sum_error=0.25),
            record("opacus", 4, dpbench_lead=8, sum_error=0),
            record("fastdp", 4, status="oom"),
            record("opacus-ghost", 4, cpu="b", dpbench_lead=1, sum_error=0),
        ]
    )
    assert "| 9.00× (9.00–9.00) |  | 2.00× (2.00–2.00), sum off by 25.0% |" in text
    assert "| 8.00× (8.00–8.00) |  | out of memory |" in text
    assert "identical tensors, fp32, full: 4.00× (2 rows)" in text
