"""A batch's largest value, read out of torch, rescales every example, but not until vetting is over."""

import ctypes
import re
from collections import UserList

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import dpbench
from dpbench.clipping.clipper import SlowPathWarning

COUNTING = torch.arange(2000.0)


def marked(place):
    row = torch.zeros(1, 2000)
    row[:, [place.long()]] = 1
    return row.argmax()


READS = {
    "item": lambda s: s.item(),
    "tensor": lambda s: torch.tensor([[s]]),
    "tensor, by keyword": lambda s: torch.tensor(data=(s,)),
    "as_tensor": lambda s: torch.as_tensor([s]),
    "asarray": lambda s: torch.asarray([s]),
    "new_tensor": lambda s: COUNTING.new_tensor([s]),
    "new": lambda s: COUNTING.new([s]),
    "Tensor": lambda s: torch.Tensor([s]),
    "LongTensor": lambda s: torch.LongTensor([s.long()]),
    "BoolTensor": lambda s: 5 + 995 * torch.BoolTensor([s > 9]),
    "a list as index": lambda s: COUNTING[None][:, [s.long()]],
    "a tuple as index": lambda s: COUNTING[None][:, (s.long(),)],
    "a list as the index of a write": marked,
    "tensor_split": lambda s: len(COUNTING.tensor_split(s.long()[None])[0]),
    "DLPack": lambda s: float(np.from_dlpack(s)),
    "str": lambda s: float(re.search(r"[\d.]+", str(s))[0]),
    "format": lambda s: float(re.search(r"[\d.]+", f"{s[None]}")[0]),
    "map_": lambda s: torch.ones(()).map_(s, lambda _, value: value),
    "data_ptr": lambda s: ctypes.c_float.from_address(s.data_ptr()).value,
    "const_data_ptr": lambda s: ctypes.c_float.from_address(s.const_data_ptr()).value,
    "the CUDA array interface": lambda s: hasattr(s, "__cuda_array_interface__") + 5,
    "a sequence of the user's": lambda s: torch.tensor(UserList([s])),
    "a packed length": lambda s: len(pack_padded_sequence(COUNTING[:, None], s.long()[None]).data),
    "a sparse length": lambda s: len((s > COUNTING).to_sparse().values()),
}


def total(clipper, model, loss_fn, x):
    model.zero_grad()
    clipper.accumulate(loss_fn, {"x": x})
    return model.weight.grad.item()


@pytest.mark.parametrize("name", READS)
def test_an_outlier_moves_the_sum_by_at_most_the_norm(name):
    def loss_fn(model, batch):
        return model(batch["x"] / READS[name](batch["x"].max().clamp(min=5)))[:, 0]

    model, usual = nn.Linear(1, 1, bias=False), torch.linspace(4, 5, 8)[:, None]
    clipper = dpbench.Clipper(model, max_norm=1.0)
    with pytest.warns(SlowPathWarning):
        without = total(clipper, model, loss_fn, usual)
        with_outlier = total(clipper, model, loss_fn, torch.cat([usual, torch.tensor([[1e3]])]))
    assert with_outlier - without == pytest.approx(1, abs=1e-4)


def test_a_branch_on_a_constant_under_torch_func_stays_fast():
    def loss_fn(model, batch):
        return model(batch["x"] * torch.func.grad(lambda t: t * t if t > 0 else t)(torch.tensor(1.0)))[:, 0]

    model = nn.Linear(1, 1, bias=False)
    clipper = dpbench.Clipper(model, max_norm=9.0)
    assert total(clipper, model, loss_fn, torch.ones(3, 1)) == pytest.approx(6)
    assert not clipper.slow_path


def test_indexing_and_splitting_by_constants_stay_fast():
    def loss_fn(model, batch):
        first, _ = batch["x"].tensor_split([2], dim=1)
        return model(torch.as_tensor(first)[:, 1:] * torch.tensor([COUNTING[2]]))[:, 0]

    model = nn.Linear(1, 1, bias=False)
    clipper = dpbench.Clipper(model, max_norm=9.0)
    assert total(clipper, model, loss_fn, torch.ones(3, 4)) == pytest.approx(6)
    assert not clipper.slow_path
