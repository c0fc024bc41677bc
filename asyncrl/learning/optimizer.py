"""RMSProp, Adam and SOAP over one flat block of weights: shared in Hogwild mode, and averaged across ranks."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from asyncrl.core.shared import _coptim
from asyncrl.devices.device import Placement, relocate
from asyncrl.devices.peers import Peers
from asyncrl.learning import soap
from asyncrl.nets.native._cwatch import Watch
from asyncrl.settings.schedules import value_at
from asyncrl.settings.schema import OptimizerConfig

ALPHA = 0.99  # RMSProp's mean square decays by this.
BETA1 = 0.9
BETA2 = 0.999
ENGINE = torch.autograd.Variable._execution_engine


class Optimizer:
    """`Context.optimizer` makes one. An algorithm calls `step`, and the run calls the other methods."""

    def __init__(self, sources: tuple[nn.Module | Tensor, ...], config: OptimizerConfig, placement: Placement) -> None:
        self._sources = sources
        self._config = config
        self._share = placement.share
        self._native = placement.device.is_host
        self._beta2 = soap.BETA2 if config.optimizer == "soap" else BETA2
        self.lr = torch.tensor(config.lr, device=placement.device.place)
        self.failures = torch.zeros_like(self.lr)  # Off the CPU, this counts the gradients that were not finite.
        self.soap_period = soap.PERIOD
        self.pause: Callable[[], object] = lambda: None  # Called before and after the backward pass, to let envs go on.
        self.flatten(torch.device("cpu"))

    def _all_parameters(self) -> list[Tensor]:
        groups = (each.parameters() if isinstance(each, nn.Module) else [each] for each in self._sources)
        return list(dict.fromkeys(param for group in groups for param in group))

    def parameters(self) -> list[Tensor]:
        return [param for param in self._all_parameters() if param.requires_grad]

    def flatten(self, place: torch.device) -> None:
        """Make each parameter and its gradient a view into one flat tensor on `place`, and start the moments at 0."""
        config = self._config
        self._params = self.parameters()
        sizes = [param.numel() for param in self._params]
        if not sum(sizes):
            raise ValueError("an optimizer needs at least one parameter that requires a gradient")
        self.weights = torch.zeros(sum(sizes), device=place)
        self._grads = torch.zeros_like(self.weights)
        self.master = self.weights  # The updates go here. `share` replaces it.
        self._pulled: Tensor | None = None
        self._spans = [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]
        self._views = [
            (relocate(param, self.weights[span]), relocate(param, self._grads[span]))
            for param, span in zip(self._params, self._spans, strict=True)
        ]
        self._bind()
        self.state = {"updates": torch.tensor(0, device=place), "square": torch.zeros_like(self.weights)}
        if config.optimizer != "rmsprop":
            self.state["mean"] = torch.zeros_like(self.weights)
        self._soap = None
        self.multiplications = 0  # in the matrix products of one step
        if config.optimizer == "soap":
            sharers = self._share.peers if self._share.divides else Peers()
            matrices = list(soap.matrices(self._params, config.soap_outputs))
            self.multiplications = sum(2 * math.prod(x.shape) * x.shape[axis] for x in matrices for axis in x.bases)
            self._soap = soap.Eigenbases(matrices, self._grads, self.state, sharers)
        decays = [torch.full((param.numel(),), config.weight_decay * (param.ndim > 1)) for param in self._params]
        self._decay = torch.cat(decays).to(place) if config.weight_decay else None

    def _bind(self) -> None:
        for param, (weight, grad) in zip(self._params, self._views, strict=True):
            if param.dtype != torch.float32:
                raise ValueError(f"an optimizer needs float32 parameters, and one is {param.dtype}")
            param.data = weight.copy_(param.detach().clone())
            param.grad = grad
        self._left_out = list(set(self._all_parameters()) - set(self._params))
        self._watch = Watch((each for each in self._sources if isinstance(each, nn.Module)), self._params)

    def _follow_changes(self) -> None:
        """Take in whatever the algorithm has done to the parameters since the last step."""
        if self._watch.changed() or any(param.requires_grad for param in self._left_out):
            still_there, known = set(self._all_parameters()), set(self._params)
            newcomers = [param for param in self.parameters() if param not in known]
            params = [old if old in still_there or not newcomers else newcomers.pop(0) for old in self._params]
            shapes = [param.shape for param in params if param in still_there]
            if newcomers or shapes != [weight.shape for weight, _ in self._views]:
                raise ValueError(
                    "an optimizer's parameters have changed since the algorithm was built: one was added, removed, "
                    "resized or unfrozen. Give it all of them in the constructor, and freeze those that start later "
                    "in learn."
                )
            self._params = params
            self._bind()
        for param, (_, grad) in zip(self._params, self._views, strict=True):
            if param.grad is not grad:  # A module's `zero_grad` drops the view.
                param.grad = grad
        if self._pulled is not None and not torch.equal(self.weights, self._pulled):
            written = self.weights != self._pulled
            self.master[written] = self.weights[written]

    def share(self, master: Tensor, *, expect_writes: bool) -> None:
        """Send the updates to Hogwild's shared block, and keep the parameters as a private copy of it.

        Autograd would not notice another process writing a weight between the forward and the backward pass. With
        `expect_writes`, each step first looks for what the algorithm itself has written into the private copy.
        """
        self.master = master
        if self._soap:
            self._soap.bind()
        self._pulled = torch.empty_like(master) if expect_writes else None
        self.pull()

    def pull(self) -> None:
        if self.master is not self.weights:
            self.weights.copy_(self.master)
            if self._pulled is not None:
                self._pulled.copy_(self.weights)

    def refresh(self, updates: int) -> None:
        """Do the work that a CUDA graph cannot hold, between two rollouts. `updates` counts this process's."""
        if self._soap and self._soap.refresh(updates, self.soap_period) and not self._share.divides:
            self._share.average(self.weights)  # Ranks on unlike processors may find other bases, and would drift apart.

    def close(self) -> None:
        self.pause = lambda: None
        if self._soap:
            self._soap.close()

    def gather_state(self) -> None:
        """Make `state` whole, where the learners have divided the step between them. Each of them must call it."""
        if self._soap:
            self._soap.gather()

    def schedule(self, steps: int, total: int, newest: int = 0) -> float:
        """Set the learning rate for the `newest` of the `steps`. It decays by the steps that came before those."""
        config = self._config
        decay = config.lr_decay
        linear, halving = decay if isinstance(decay, tuple) else (decay is True, 0 if decay is True else decay)
        lr = config.lr * max(1 - (steps - newest) / total, 0) if linear else config.lr
        if any(config.lr_schedule):
            lr *= value_at(config.lr_schedule, (steps - newest) / total) / max(config.lr_schedule)
        if halving:
            lr /= 1 + steps / halving
        self.lr.fill_(lr)
        return lr

    def step(self, loss: Tensor) -> Tensor:
        """Make one update of this optimizer's parameters, and return the gradient's norm before clipping.

        It zeroes the gradients and calls `backward` itself, and no other parameter gets a gradient. A gradient that is
        not finite changes nothing, and ends the run with an error.

        Args:
            loss: The scalar that the update lowers.
        """
        if loss.numel() != 1:
            raise ValueError(f"the loss must be one number, and has shape {tuple(loss.shape)}")
        if params := self.begin_step():
            # `loss.backward(inputs=params)` ends in this call, but takes a fifth longer on a small network.
            ENGINE.run_backward((loss,), (torch.ones_like(loss),), False, False, tuple(params), accumulate_grad=True)
        return self.end_step()

    def begin_step(self, undisturbed: bool = False) -> list[Tensor]:
        """Zero the gradients, and return the parameters that need one. `undisturbed` is as in `Context`."""
        self.pause()
        if not undisturbed:
            self._follow_changes()
        self._grads.zero_()
        return [param for param in self._params if param.requires_grad]

    def end_step(self) -> Tensor:
        self.pause()
        self._share.average(self._grads)
        # Momentum and weight decay would still move a parameter that has been frozen.
        pairs = zip(self._params, self._spans, strict=True)
        frozen = [(span, self.master[span].clone()) for param, span in pairs if not param.requires_grad]
        if self._native:
            norm = torch.scalar_tensor(self._native_step())
        else:
            with torch.autocast(self.weights.device.type, enabled=False):  # `bf16` is for the networks alone.
                norm = self._tensor_step()
        for span, values in frozen:
            self.master[span] = values
        self.pull()
        return norm

    def _native_step(self) -> float:
        config, state = self._config, self.state
        grads = self._grads.numpy()
        norm = math.sqrt(_coptim.squared_norm(grads))
        if not math.isfinite(norm):
            raise FloatingPointError
        scale = config.max_norm / max(norm, config.max_norm)
        count = _coptim.increment(state["updates"].numpy())
        weights, own, lr = self.master, slice(None), float(self.lr)
        if self._soap:
            own = self._soap.span
            self._soap.project(count, self.soap_period, scale)
            weights, grads = self._soap.own_step.zero_(), self._soap.own_rotated.numpy()
        values, square = weights.numpy(), state["square"].numpy()[own]
        if self._decay is not None:
            _coptim.decay(self.master.numpy()[own], self._decay.numpy()[own], lr)
        if config.optimizer == "rmsprop":
            unbias = 1 / (1 - ALPHA**count) if config.bias_correction else 1.0
            _coptim.rmsprop(values, square, grads, scale, lr, ALPHA, unbias, config.eps)
        else:
            lr /= 1 - BETA1**count
            unbias = 1 / (1 - self._beta2**count)
            mean = state["mean"].numpy()[own]
            _coptim.adam(values, mean, square, grads, scale, lr, BETA1, self._beta2, unbias, config.eps)
        if self._soap:
            self.master.numpy()[own] += self._soap.project_back().numpy()
            self._share.peers.spread(self.master, own, slice(0, len(self.master)))
        return norm

    @torch.no_grad()
    def _tensor_step(self) -> Tensor:
        """Make the same update with tensor operations, none of which waits for the host."""
        config, state = self._config, self.state
        norm = self._grads.norm()
        finite = norm.isfinite()
        self.failures += ~finite
        grad = self._grads.copy_(torch.where(finite, self._grads * (config.max_norm / norm).clamp(max=1), 0))
        count = state["updates"].add_(1).double()
        if self._soap:
            self._soap.project(state["updates"], self.soap_period)
            grad = self._soap.rotated
        if config.optimizer == "rmsprop":
            square = state["square"].lerp_(grad * grad, 1 - ALPHA)
            change = grad / ((square / (1 - ALPHA**count) if config.bias_correction else square) + config.eps).sqrt()
        else:
            mean = state["mean"].lerp_(grad, 1 - BETA1) / (1 - BETA1**count)
            square = state["square"].lerp_(grad * grad, 1 - self._beta2) / (1 - self._beta2**count)
            change = mean / (square.sqrt() + config.eps)
        if self._soap:
            self._soap.step.copy_(change)
            change = self._soap.project_back()
        if self._decay is not None:
            change.addcmul_(self.weights, self._decay)
        self.weights -= self.lr * finite * change
        return norm
