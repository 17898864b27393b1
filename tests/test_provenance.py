"""State that carries one batch's examples into another's loss is refused, and other state is not."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dpbench
from trainers import compute_squared_loss, copy_weights, make_data, make_linear, make_trainer, run_steps

pytestmark = pytest.mark.filterwarnings("ignore::dpbench.clipping.clipper.SlowPathWarning")
GLOBAL_STATE = {}


def make_closure_state():
    mean = torch.zeros(3)

    def update_mean(value):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * value

    return lambda: mean, update_mean


def make_global_state():
    GLOBAL_STATE["mean"] = torch.zeros(3)
    return lambda: GLOBAL_STATE["mean"], lambda value: GLOBAL_STATE.update(mean=value.detach().clone())


def make_nested_state():
    state = SimpleNamespace(history={"means": [(torch.zeros(3),)]})
    return lambda: state.history["means"][-1][0], lambda value: state.history["means"].append((value.double(),))


def make_in_place_state():
    mean = torch.zeros(3)
    return lambda: mean, lambda value: mean.lerp_(value, 0.1)


def make_view_state():
    means = torch.zeros(2, 3)
    return lambda: means.sum(0), lambda value: means.data[1].copy_(value)


def make_sparse_state():
    means = [torch.zeros(3).to_sparse()]
    return lambda: means[-1].to_dense(), lambda value: means.append(value.to_sparse())


STATE_FACTORIES = [
    make_closure_state,
    make_global_state,
    make_nested_state,
    make_in_place_state,
    make_view_state,
    make_sparse_state,
]


def make_stateful_loss(make_state):
    get_mean, update_mean = make_state()

    def compute_loss(model, batch):
        losses = compute_squared_loss(model, {"x": batch["x"] - get_mean().float()})
        update_mean(batch["x"].mean(0))
        return losses

    return compute_loss


def make_model(path):
    model = make_linear()
    if path == "slow":
        model.weight.register_hook(lambda gradient: gradient)
    return model


def assert_refused_without_charge(trainer, message="earlier batch"):
    model, step_count = trainer.clipper.model, trainer.steps_taken
    weights = copy_weights(model)
    for _ in range(2):
        with pytest.raises(dpbench.UsageError, match=message):
            trainer.step()
    assert trainer.steps_taken == step_count
    assert torch.equal(copy_weights(model), weights)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("path", ["fast", "slow", "single"])
@pytest.mark.parametrize("make_state", STATE_FACTORIES)
def test_running_mean_is_refused_before_first_step(make_state, path):
    tokens = 1 if path == "single" else None
    trainer = make_trainer(make_model(path), loss_fn=make_stateful_loss(make_state), micro_batch_tokens=tokens)
    assert_refused_without_charge(trainer)


@pytest.mark.parametrize("make_state", STATE_FACTORIES)
def test_accumulate_refuses_second_single_example(make_state):
    model, loss_fn, batch = make_linear(), make_stateful_loss(make_state), {"x": torch.ones(1, 3)}
    dpbench.Clipper(model).accumulate(loss_fn, batch)
    first_sum = model.weight.grad.clone()
    with pytest.raises(dpbench.UsageError, match="earlier batch"):
        dpbench.Clipper(model).accumulate(loss_fn, batch)
    assert torch.equal(model.weight.grad, first_sum)


def test_slow_path_example_cannot_feed_next_example():
    """Only an outlier that runs alone stores itself, so neither vetting nor the batched pass sees the state."""
    outliers = [torch.zeros(3)]

    def compute_loss(model, batch):
        losses = compute_squared_loss(model, {"x": batch["x"] - outliers[-1]})
        if batch["x"].min() > 50:
            outliers.append(batch["x"][0])
        return losses

    clipper, batch = dpbench.Clipper(make_linear()), make_data()
    clipper.accumulate(compute_loss, batch)
    batch["x"][0] = 100
    with pytest.raises(dpbench.UsageError, match="earlier batch"):
        clipper.accumulate(compute_loss, batch)


TRANSFORMS = {
    "clone": lambda mean, last: last.detach().clone(),
    "average": lambda mean, last: 0.9 * mean + 0.1 * last,
    "in place": lambda mean, last: mean.lerp_(last, 0.1),
    "stack": lambda mean, last: torch.stack([mean, last]).max(0).values.double().float(),
    "deepcopy": lambda mean, last: copy.deepcopy(last),
}


@pytest.mark.parametrize("path", ["fast", "slow"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tensor_transformed_between_steps_is_refused(transform, path):
    state = {"mean": torch.zeros(3)}

    def compute_loss(model, batch):
        state["last"] = batch["x"].mean(0)
        return compute_squared_loss(model, {"x": batch["x"] - state["mean"]})

    trainer = make_trainer(make_model(path), loss_fn=compute_loss)
    trainer.step()
    state["mean"] = TRANSFORMS[transform](state["mean"], state["last"])
    assert_refused_without_charge(trainer)


@pytest.mark.parametrize("read_value", [lambda tensor: tensor.item(), lambda tensor: tensor.tolist()])
def test_reading_earlier_batch_into_python_is_refused(read_value):
    means = [torch.zeros(())]

    def compute_loss(model, batch):
        offset = read_value(means[-1])
        means.append(batch["x"].mean())
        return compute_squared_loss(model, {"x": batch["x"] - offset})

    assert_refused_without_charge(make_trainer(make_linear(), loss_fn=compute_loss), "earlier batch into Python")


@pytest.mark.parametrize("tokens", [None, 1])
@pytest.mark.parametrize("convert", [float, lambda tensor: tensor.numpy().copy()])
def test_running_mean_outside_torch_is_refused(convert, tokens):
    state = {"mean": 0.0}

    def compute_loss(model, batch):
        losses = compute_squared_loss(model, {"x": batch["x"] - float(state["mean"])})
        state["mean"] = 0.99 * state["mean"] + 0.01 * convert(batch["x"].mean())
        return losses

    trainer = make_trainer(make_linear(), loss_fn=compute_loss, micro_batch_tokens=tokens)
    assert_refused_without_charge(trainer, "different losses for the same input")


@pytest.mark.parametrize("path", ["fast", "slow"])
def test_caches_workspaces_and_logs_do_not_change_training(path):
    cache, workspaces, logged_losses, weight = {}, {}, [], torch.ones(())

    def compute_loss(model, batch):
        inputs = batch["x"]
        ones = cache.setdefault("ones", torch.ones(3).to(inputs).type_as(inputs) + inputs.new_zeros(3))
        workspace = workspaces.setdefault(len(inputs), torch.empty_like(inputs))
        losses = compute_squared_loss(model, {"x": workspace.copy_(inputs) * ones}) * weight
        logged_losses.append(losses.detach())
        return losses

    trainer = make_trainer(make_model(path), loss_fn=compute_loss)
    for _ in range(trainer.plan.steps):
        trainer.step()
        weight = torch.ones_like(torch.cat(logged_losses).mean())  # takes only its shape from the examples
    assert bool(trainer.clipper.slow_path) == (path == "slow")
    assert torch.equal(copy_weights(trainer.clipper.model), run_steps(make_trainer(make_model(path))))


def test_batch_tensors_can_be_reused_and_come_from_earlier_pass():
    model, batch, outputs = nn.Linear(3, 3), make_data(), []

    def compute_loss(model, batch):
        outputs.append(model(batch["x"]).detach())
        return compute_squared_loss(model, batch)

    clipper = dpbench.Clipper(model)
    assert torch.equal(clipper.accumulate(compute_loss, batch), clipper.accumulate(compute_loss, batch))
    assert type(batch["x"]) is torch.Tensor
    expected = clipper.accumulate(compute_squared_loss, {"x": model(batch["x"]).detach()})
    torch.testing.assert_close(clipper.accumulate(compute_squared_loss, {"x": outputs[-1]}), expected)


def test_retained_tensor_prints_and_saves_as_plain_tensor():
    retained = []
    dpbench.Clipper(make_linear()).accumulate(
        lambda model, batch: retained.append(batch["x"] * 2) or compute_squared_loss(model, batch),
        {"x": torch.ones(1, 3)},
    )
    expected, file = torch.full((1, 3), 2.0), io.BytesIO()
    torch.save(retained[-1], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is torch.Tensor and torch.equal(loaded, expected)
    assert repr(retained[-1]) == repr(expected) and f"{retained[-1].sum():.1f}" == "6.0"
    assert retained[-1].numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("path", ["fast", "slow"])
def test_metric_attribute_does_not_change_training(path):
    def compute_loss(model, batch):
        losses = compute_squared_loss(model, batch)
        model.loss_total = model.loss_total + losses.detach().sum()
        return losses

    model = make_model(path)
    model.loss_total = torch.zeros(())
    assert torch.equal(run_steps(make_trainer(model, loss_fn=compute_loss)), run_steps(make_trainer(make_model(path))))
    assert model.loss_total > 0


BUFFER_UPDATES = {
    "examples in place": lambda model, inputs: model.total.add_(inputs.sum()),
    "examples rebound": lambda model, inputs: setattr(model, "total", model.total + inputs.sum()),
    "counter in place": lambda model, inputs: model.total.add_(1),
    "counter through data": lambda model, inputs: model.total.data.add_(1),
    "counter rebound": lambda model, inputs: setattr(model, "total", model.total + 1),
}


@pytest.mark.parametrize("tokens", [None, 1])
@pytest.mark.parametrize("update", BUFFER_UPDATES)
def test_buffer_update_is_refused_by_name(update, tokens):
    def compute_loss(model, batch):
        BUFFER_UPDATES[update](model, batch["x"])
        return compute_squared_loss(model, batch)

    model = make_linear()
    model.register_buffer("total", torch.zeros(()))
    trainer = make_trainer(model, loss_fn=compute_loss, micro_batch_tokens=tokens)
    assert_refused_without_charge(trainer, "writes into total(?!.*eval)")
    assert update == "counter rebound" or model.total == 0


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("layer_type", [nn.Embedding, nn.EmbeddingBag])
def test_embedding_max_norm_is_refused_before_rows_change(layer_type, is_training):
    model = layer_type(5, 4, max_norm=0.1).train(is_training)
    trainer = make_trainer(model, data={"x": torch.randint(5, (24, 2))})
    assert_refused_without_charge(trainer, "set max_norm=None")


def test_masking_weight_data_is_allowed():
    def compute_loss(model, batch):
        model.weight.data *= torch.ones(2, 3).tril()
        return compute_squared_loss(model, batch)

    model, batch = make_linear(), make_data()
    norms = dpbench.Clipper(model).accumulate(compute_loss, batch)
    assert not model.weight.triu(1).any()
    torch.testing.assert_close(norms, dpbench.Clipper(model).accumulate(compute_squared_loss, batch))


def write_parameter_through_numpy(model, x):
    model.offset.data.add_(torch.from_numpy(x.numpy().mean(0)))


def rebind_buffer_to_maximum(model, x):
    model.maximum = torch.tensor(max(model.maximum.item(), x.max().item()))


def replace_buffer_data(model, x):
    model.maximum.data = torch.tensor(x.max().item())


@pytest.mark.parametrize("write", [write_parameter_through_numpy, rebind_buffer_to_maximum, replace_buffer_data])
def test_value_read_into_python_cannot_be_written_to_the_model(write):
    model = make_linear()
    model.offset = nn.Parameter(torch.zeros(3), requires_grad=False)
    model.register_buffer("maximum", torch.zeros(()))

    def compute_loss(model, batch):
        write(model, batch["x"])
        return compute_squared_loss(model, batch)

    trainer = make_trainer(model, loss_fn=compute_loss)
    with pytest.raises(dpbench.UsageError, match=r"writes into (offset|maximum)"):
        trainer.step()
    assert trainer.steps_taken == 0 and not model.offset.any()


@pytest.mark.parametrize(
    "update",
    [
        lambda state, x: max(state, x.abs().max().item()),
        lambda state, x: 0.9 * state + 0.1 * x.std().item() if len(x) > 1 else state,
    ],
    ids=["maximum", "multi-example mean"],
)
def test_python_state_that_only_a_larger_batch_changes_is_refused(update):
    state = 0.0

    def compute_loss(model, batch):
        nonlocal state
        state = update(state, batch["x"])
        return compute_squared_loss(model, {"x": batch["x"] - state})

    trainer = make_trainer(make_linear(), loss_fn=compute_loss)
    with pytest.raises(dpbench.UsageError, match="different losses for the same input"):
        trainer.step()
    assert trainer.steps_taken == 0
