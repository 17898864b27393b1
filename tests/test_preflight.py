"""Bad arguments raise `UsageError` and cost no step; a step that fails later is charged and exposes nothing."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpbench
from dpbench.clipping.clipper import SlowPathWarning
from dpbench.training.preflight import Preflight
from trainers import (
    EXAMPLE_COUNT,
    PLAN,
    TEST_KEY,
    compute_squared_loss,
    copy_weights,
    make_data,
    make_linear,
    make_trainer,
    run_steps,
)


def make_items(data):
    return [{name: column[index] for name, column in data.items()} for index in range(EXAMPLE_COUNT)]


def replace_item(item):
    items = make_items(make_data())
    items[17] = item
    return items


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"key": "hunter2"}, "key must be a dpbench.Key"),
        ({"key": b"hunter2"}, "key must be a dpbench.Key"),
        ({"key": 0}, "key must be a dpbench.Key"),
        ({"clipper": nn.Linear(3, 2)}, "clipper must be"),
        ({"loss_fn": None}, "loss_fn must be callable"),
        ({"loss_fn": lambda batch: batch}, "loss_fn must be callable"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "MSELoss takes an input and a target"),
        ({"plan": {"epsilon": 3}}, "plan must be"),
        ({"optimizer": None}, "optimizer must be"),
        ({"optimizer": torch.optim.SGD}, "optimizer must be"),
        ({"precision": "fp16"}, "precision"),
        ({"micro_batch_tokens": -1}, "micro_batch_tokens"),
        ({"micro_batch_tokens": 2.5}, "micro_batch_tokens"),
        ({"micro_batch_tokens": "64"}, "micro_batch_tokens"),
        ({"cuda_graphs": "no"}, "cuda_graphs"),
        ({"data": None}, "random access"),
        ({"data": {"x": [[0.0] * 3] * EXAMPLE_COUNT}}, "must be a tensor"),
        ({"data": TensorDataset(make_data()["x"])}, "is not a dict"),
        ({"data": [{"x": [0.0, 1.0, 2.0]}] * EXAMPLE_COUNT}, "column 'x' holds lists"),
        ({"data": [{"x": torch.ones(3), "name": "hunter2"}] * EXAMPLE_COUNT}, "column 'name' holds"),
        ({"data": replace_item({"x": torch.ones(4)})}, "items 16 to 23"),
        ({"data": replace_item({"x": "hunter2"})}, "items 16 to 23"),
        ({"data": replace_item(None)}, "items 16 to 23"),
        ({"data": [{"x": torch.ones(3 + index // 8)} for index in range(EXAMPLE_COUNT)]}, "items 0 and 8"),
    ],
)
def test_constructor_refuses_bad_argument(overrides, message):
    with pytest.raises(dpbench.UsageError, match=message) as caught:
        make_trainer(make_linear(), **overrides)
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: dpbench.Clipper(model.parameters()), "model must be"),
        (lambda model: dpbench.Clipper(model, max_norm="1"), "max_norm"),
        (lambda model: dpbench.Clipper(model, per_layer="no"), "per_layer"),
        (lambda model: dpbench.Clipper(model, spare_bytes=-1), "spare_bytes"),
        (lambda model: dpbench.Clipper(model, spare_bytes=None), "spare_bytes"),
        (lambda model: accumulate_batch(model, key="abc"), "key must be"),
        (lambda model: accumulate_batch(model, key=dpbench.Key("abc")), "bytes"),
        (lambda model: make_trainer(model, key=dpbench.Key("abc")), "bytes"),
        (lambda model: accumulate_batch(model, scale="2"), "scale"),
        (lambda model: accumulate_batch(model, scale=math.nan), "scale"),
        (lambda model: accumulate_batch(model.bfloat16()), "weight is torch.bfloat16"),
        (lambda model: dpbench.Clipper(model).accumulate(make_data(), compute_squared_loss), "loss_fn"),
        (lambda model: make_trainer(model.half()), "weight is torch.float16"),
        (lambda model: make_trainer(model.requires_grad_(False)), "no trainable parameter"),
        (lambda model: make_trainer(model, optimizer=torch.optim.LBFGS(model.parameters())), "LBFGS needs a closure"),
        (lambda model: make_trainer(model, optimizer=torch.optim.SparseAdam(model.parameters())), "use Adam"),
    ],
)
def test_bad_call_raises_usage_error(call, message):
    model = make_linear()
    with pytest.raises(dpbench.UsageError, match=message):
        call(model)
    assert model.weight.grad is None


def accumulate_batch(model, **options):
    return dpbench.Clipper(model).accumulate(compute_squared_loss, make_data(), **options)


BAD_LOSSES = {
    "one loss per example": lambda model, batch: compute_squared_loss(model, batch).mean(),
    "floating-point": lambda model, batch: model(batch["x"]).argmax(1),
    "examples mix": lambda model, batch: compute_squared_loss(model, batch) / len(batch["x"]),
    "detached": lambda model, batch: compute_squared_loss(model, batch).detach(),
    "finite gradient": lambda model, batch: compute_squared_loss(model, batch).neg().sqrt(),
    "missing_column": lambda model, batch: batch["missing_column"],
}


@pytest.mark.filterwarnings("ignore::dpbench.clipping.clipper.SlowPathWarning")
@pytest.mark.parametrize("message", BAD_LOSSES)
def test_bad_loss_is_not_charged(message):
    model = make_linear()
    optimizer = torch.optim.Adam(model.parameters())
    trainer = make_trainer(model, loss_fn=BAD_LOSSES[message], optimizer=optimizer)
    with pytest.raises(KeyError if message == "missing_column" else dpbench.UsageError, match=message):
        trainer.step()
    assert trainer.steps_taken == 0 and not optimizer.state and model.weight.grad is None
    assert torch.equal(copy_weights(model), copy_weights(make_linear()))


@pytest.mark.parametrize("noise", ["gaussian", "bsr"])
def test_refused_call_does_not_change_keyed_run(noise):
    plan = dpbench.plan(examples=EXAMPLE_COUNT, batch_size=8, steps=4, noise_multiplier=1.0, noise=noise)

    def make_model():
        return nn.Sequential(make_linear(), nn.Dropout(), nn.BatchNorm1d(2).eval())

    trainer = make_trainer(model := make_model(), plan=plan)
    for step in range(plan.steps):
        model[2].train()
        with pytest.raises(dpbench.UsageError, match="batch statistics"):
            trainer.step()
        assert trainer.steps_taken == step
        model[2].eval()
        trainer.step()
    assert torch.equal(copy_weights(model), run_steps(make_trainer(make_model(), plan=plan)))


def test_preflight_does_not_change_keyed_run(monkeypatch):
    def train_model():
        model = nn.Sequential(nn.utils.spectral_norm(make_linear()), nn.Dropout())
        with warnings.catch_warnings(action="ignore", category=SlowPathWarning):
            return run_steps(make_trainer(model, optimizer=torch.optim.Adam(model.parameters())))

    with_preflight = train_model()
    monkeypatch.setattr(Preflight, "run", lambda *arguments: None)
    assert torch.equal(with_preflight, train_model())


def test_batch_norm_advice_offers_eval_only_with_trained_statistics():
    model = nn.Sequential(make_linear(), nn.BatchNorm1d(2))
    with pytest.raises(dpbench.UsageError, match=r"GroupNorm$"):
        accumulate_batch(model)
    model(torch.randn(4, 3))
    with pytest.raises(dpbench.UsageError, match=r"public data, call \.eval\(\) on that layer"):
        accumulate_batch(model)


@pytest.mark.parametrize("convert", [dict, make_items])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_column_is_refused(value, convert):
    data = make_data() | {"y": torch.full((EXAMPLE_COUNT,), value)}
    with pytest.raises(dpbench.UsageError, match="column 'y' holds only NaN"):
        make_trainer(make_linear(), data=convert(data))


@pytest.mark.parametrize("convert", [dict, make_items])
@pytest.mark.parametrize("cause", ["column 'x'", "parameter weight"])
def test_data_without_finite_gradient_is_not_charged(cause, convert):
    model, data = make_linear(), make_data()
    (data["x"] if cause == "column 'x'" else model.weight.data)[:, 1] = math.nan
    trainer = make_trainer(model, data=convert(data))
    with pytest.raises(dpbench.UsageError, match=f"only noise; the {cause} holds NaN"):
        trainer.step()
    assert trainer.steps_taken == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert", [dict, make_items])
@pytest.mark.parametrize("bad_rows", [slice(1), slice(0, None, 3), slice(-1)])
def test_non_finite_rows_add_zero_silently(bad_rows, convert):
    def compute_loss(model, batch):
        return compute_squared_loss(model, batch) * batch["weight"]

    def train_model(value):
        data = make_data() | {"weight": torch.ones(EXAMPLE_COUNT)}
        data["weight"][bad_rows] = value
        return run_steps(make_trainer(make_linear(), data=convert(data), loss_fn=compute_loss))

    torch.testing.assert_close(train_model(math.nan), train_model(0.0))


def test_infinite_attention_mask_is_accepted():
    def compute_loss(model, batch):
        return (model(batch["x"]).repeat(1, 2) + batch["mask"]).softmax(1)[:, 0]

    mask = torch.tensor([0, 0, 0, -math.inf]).repeat(EXAMPLE_COUNT, 1)
    assert (
        run_steps(make_trainer(make_linear(), data=make_data() | {"mask": mask}, loss_fn=compute_loss)).isfinite().all()
    )


def test_variable_shapes_train_in_micro_batches_of_one():
    lengths = [1 + index % 3 for index in range(EXAMPLE_COUNT)]
    items = [{"x": row.repeat(length, 1)} for row, length in zip(make_data()["x"], lengths)]
    trainer = make_trainer(
        make_linear(),
        data=items,
        loss_fn=lambda model, batch: compute_squared_loss(model, {"x": batch["x"].mean(1)}),
        micro_batch_tokens=1,
    )
    torch.testing.assert_close(run_steps(trainer), run_steps(make_trainer(make_linear())))


def test_optimizer_of_other_parameters_is_refused():
    model, head = make_linear(), nn.Linear(2, 2)
    for parameters in (copy.deepcopy(model).parameters(), [*model.parameters(), *head.parameters()]):
        with pytest.raises(dpbench.UsageError, match="2 trainable parameters that are not in the clipper's model"):
            make_trainer(model, optimizer=torch.optim.SGD(parameters, lr=0.1))
    with pytest.raises(dpbench.UsageError, match="holds no trainable parameter"):
        make_trainer(model, optimizer=torch.optim.SGD([model.bias.requires_grad_(False)], lr=0.1))


def test_second_optimizer_works_after_one_warning():
    model = make_linear()
    trainer = make_trainer(model, optimizer=torch.optim.SGD([model.weight], lr=0.1))
    with pytest.warns(UserWarning, match="optimizer does not update 1 trainable parameters, such as bias") as caught:
        for _ in range(PLAN.steps):
            trainer.step()
            torch.optim.SGD([model.bias], lr=0.1).step()
    assert len(caught) == 1
    assert torch.equal(copy_weights(model), run_steps(make_trainer(make_linear())))


@pytest.mark.filterwarnings("error")
def test_parameters_can_be_frozen_and_unfrozen_between_steps():
    trainer = make_trainer(model := make_linear())
    for is_trainable in (False, True, False):
        previous_weight = model.weight.requires_grad_(is_trainable).detach().clone()
        trainer.step()
        assert torch.equal(model.weight, previous_weight) != is_trainable


def test_sparse_embedding_trains_as_dense_embedding():
    def train_model(is_sparse):
        torch.manual_seed(0)
        model = nn.Embedding(5, 2, sparse=is_sparse)
        data = {"x": torch.arange(2 * EXAMPLE_COUNT).view(-1, 2) % 5}
        return run_steps(make_trainer(model, data=data, optimizer=torch.optim.Adam(model.parameters())))

    torch.testing.assert_close(train_model(True), train_model(False))


def test_slow_path_warns_once_before_first_step():
    model = make_linear()
    model.weight.register_hook(lambda gradient: gradient)
    trainer = make_trainer(model)
    with warnings.catch_warnings(action="error"), pytest.raises(SlowPathWarning):
        trainer.step()
    assert trainer.steps_taken == 0
    with pytest.warns(SlowPathWarning) as caught:
        run_steps(make_trainer(model))
    assert [warning.filename.endswith("trainers.py") for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_slow_path_after_first_step_does_not_warn():
    trainer = make_trainer(model := make_linear())
    trainer.step()
    model.weight.register_hook(lambda gradient: gradient)
    trainer.step()
    trainer.clipper.model.eval()  # a new configuration, so the preflight runs again
    trainer.step()
    assert trainer.clipper.slow_path


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_failure_within_batch_is_charged_and_leaves_no_partial_sum(error_type):
    remaining_calls = math.inf

    def compute_loss(model, batch):
        nonlocal remaining_calls
        if (remaining_calls := remaining_calls - 1) < 0:
            raise error_type
        return F.mse_loss(model(batch["x"]), batch["x"][:, :2], reduction="none").sum(1)

    assert len(PLAN.sample(1, TEST_KEY)) > 2
    trainer = make_trainer(model := make_linear(), loss_fn=compute_loss, micro_batch_tokens=64)
    trainer.step()
    weights, gradient, remaining_calls = copy_weights(model), model.weight.grad, 1
    with pytest.raises(error_type):
        trainer.step()
    assert trainer.steps_taken == 2 and torch.equal(copy_weights(model), weights)
    assert not gradient.any() and not model.weight.grad.any()


def test_failure_in_optimizer_is_charged():
    def raise_error(*arguments):
        raise dpbench.UsageError("from the hook")

    trainer = make_trainer(model := make_linear())
    trainer.update.optimizer.register_step_pre_hook(raise_error)
    with pytest.raises(dpbench.UsageError, match="from the hook"):
        trainer.step()
    assert trainer.steps_taken == 1 and model.weight.grad.all()
