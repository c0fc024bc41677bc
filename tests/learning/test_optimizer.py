"""The algorithms' optimizer, against plain references."""

import copy

import numpy as np
import pytest
import torch
from parts import algorithm, weights
from torch import nn

from asyncrl.devices.device import Device, Placement
from asyncrl.learning import soap
from asyncrl.learning.optimizer import Optimizer
from asyncrl.settings.schema import OptimizerConfig


class Apart(Device):
    """A device whose tensors are not for the native kernels, so that the optimizer steps in torch."""

    is_host = False


DEVICES = {True: Device(), False: Apart()}


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_the_optimizer_equals_its_formula_and_keeps_any_layout(kind, native):
    def model(space):
        layers = nn.Unflatten(1, (3, 1, 1)), nn.Conv2d(3, 4, 3, padding=1), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    made = algorithm("a3c", model=model, on=DEVICES[native], optimizer=kind, lr=0.01, eps=1e-4, max_norm=0.3)
    twin, obs, squares = copy.deepcopy(made.policy), [torch.randn(9, 3)], {}
    adam = torch.optim.Adam(twin.parameters(), lr=0.01, eps=1e-4)
    for count in range(1, 4):
        made.optimizer.step(made.policy.predict(obs)[0].square().mean())
        twin.zero_grad()
        twin.predict(obs)[0].square().mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        if kind == "adam":
            adam.step()
        for param in (param for param in twin.parameters() if kind == "rmsprop" and param.grad is not None):
            squares[param] = 0.99 * squares.get(param, 0) + 0.01 * param.grad**2
            param.data -= 0.01 * param.grad / (squares[param] / (1 - 0.99**count) + 1e-4).sqrt()
    torch.testing.assert_close(weights(made.policy), weights(twin), atol=1e-5, rtol=0)
    assert made.policy.encoder.model[1].weight.is_contiguous(memory_format=torch.channels_last)
    assert np.array_equal(made.optimizer.state["updates"], 3)


class PlainSoap:
    """Algorithm 3 of Vyas et al. for one matrix, whose momentum stays in the weights' own axes."""

    def __init__(self, rows, columns, stride):
        self.stride = stride  # the paper's is 1
        self.left, self.right = torch.zeros(rows, rows).double(), torch.zeros(columns, columns).double()
        self.q_left, self.q_right = torch.eye(rows).double(), torch.eye(columns).double()
        self.mean = self.square = torch.zeros(rows, columns).double()
        self.count = 0

    def search(self):
        self.coming = torch.linalg.eigh(self.left)[1], torch.linalg.eigh(self.right)[1]

    def adopt(self):
        """A variance along a new axis is that of a sum of independent parts along the old ones."""
        q_left, q_right = self.coming
        self.square = (q_left.T @ self.q_left) ** 2 @ self.square @ (self.q_right.T @ q_right) ** 2
        self.q_left, self.q_right = q_left, q_right

    def change(self, grad):
        if self.count % self.stride == 0:
            keep = 0.99**self.stride
            self.left = keep * self.left + (1 - keep) * grad @ grad.T
            self.right = keep * self.right + (1 - keep) * grad.T @ grad
        self.count += 1
        self.mean = 0.9 * self.mean + 0.1 * grad
        self.square = 0.99 * self.square + 0.01 * (self.q_left.T @ grad @ self.q_right) ** 2
        mean = self.q_left.T @ self.mean @ self.q_right / (1 - 0.9**self.count)
        return self.q_left @ (mean / ((self.square / (1 - 0.99**self.count)).sqrt() + 1e-4)) @ self.q_right.T


def started(params, native=True, **settings):
    config = OptimizerConfig(**{"eps": 1e-4, "lr": 0.01} | settings)
    return Optimizer(tuple(params), config, Placement(DEVICES[native]))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    "blank",
    [
        torch.zeros(3, 5),
        torch.zeros(5, 3).T,
        torch.zeros(1, 4),
        torch.zeros(3, 2, 2, 2).contiguous(memory_format=torch.channels_last),
        torch.zeros(2, 2, 2, 3).permute(3, 2, 0, 1),
    ],
)
def test_soap_equals_the_papers_in_any_layout(blank, native):
    torch.manual_seed(0)
    bias, weight = nn.Parameter(torch.zeros(2)), nn.Parameter(blank.clone())
    optimizer = started([bias, weight], native, optimizer="soap", max_norm=2.0)
    expected = blank.flatten(1).double()
    plain = PlainSoap(*expected.shape, stride=1)
    for count in range(100):
        if count % 10 == 0:
            optimizer.refresh(count)
        if count in (10, 20, 40, 80):
            plain.search()
        if count in (10, 20, 40, 90):  # After the first period, new bases come into use at the next call.
            plain.adopt()
        grad = torch.randn(blank.shape).cumsum(1)
        optimizer.step((weight * grad).sum())
        expected = expected - 0.01 * plain.change(grad.flatten(1).double() * min(2 / grad.norm(), 1))
    torch.testing.assert_close(weight.detach().flatten(1), expected.float(), atol=1e-4, rtol=0)
    assert not bias.any()


@pytest.mark.parametrize("native", [False, True])
def test_soap_with_a_long_period_takes_its_covariances_from_every_eighth_gradient(native):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(3, 5))
    optimizer, plain = started([weight], native, optimizer="soap", max_norm=1e9), PlainSoap(3, 5, stride=8)
    optimizer.soap_period, expected = 200, 0
    for count in range(60):
        if count == 40:
            optimizer.refresh(count)
            plain.search()
            plain.adopt()
        grad = torch.randn(3, 5).cumsum(1)
        optimizer.step((weight * grad).sum())
        expected = expected - 0.01 * plain.change(grad.double())
    torch.testing.assert_close(weight.detach(), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("native", [False, True])
def test_weight_decay_is_adamws_and_spares_biases(native):
    layer = nn.Linear(3, 2)
    twin, x = copy.deepcopy(layer), torch.randn(5, 3)
    optimizer = started([layer], native, optimizer="adam", weight_decay=2.0, max_norm=1e9)
    groups = [{"params": [twin.weight], "weight_decay": 2.0}, {"params": [twin.bias], "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
    for _ in range(5):
        optimizer.step(layer(x).square().mean())
        adamw.zero_grad()
        twin(x).square().mean().backward()
        adamw.step()
    torch.testing.assert_close(weights(layer), weights(twin))


def test_soap_keeps_no_axes_for_a_long_side():
    state = started([nn.Linear(soap.LONGEST + 1, 3)], optimizer="soap").state
    assert [tuple(x.shape) for x in state.values() if x.ndim == 2] == [(3, 3), (3, 3)]


@pytest.mark.parametrize("native", [False, True])
def test_soap_rotates_only_the_inputs_of_a_layer_with_many_outputs(native):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(5, 3))
    optimizer = started([weight], native, optimizer="soap", soap_outputs=4, max_norm=1e9)
    for count in range(10):
        optimizer.step((weight * torch.randn(5, 3).cumsum(0) * torch.tensor([[1.0], [1], [0], [1], [1]])).sum())
        optimizer.refresh(count)
    assert [len(x) for name, x in optimizer.state.items() if name.startswith("axes")] == [3]
    assert weight.any(1).tolist() == [True, True, False, True, True]


def test_a_gradient_that_is_not_finite_leaves_soap_able_to_go_on():
    layer = nn.Linear(3, 3)
    optimizer, before = started([layer], native=False, optimizer="soap"), weights(layer)
    optimizer.step(layer.weight.sum() * torch.nan)
    optimizer.refresh(1)
    assert torch.equal(weights(layer), before)
    assert all(x.isfinite().all() for x in optimizer.state.values())
