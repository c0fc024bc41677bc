"""Distributions over *raw actions*, [N, K]: indices from 0 for discrete actions, and -1 to 1 across a Box."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.nets.native import Accelerated, _csample, can_read

ILLEGAL = -1e9  # A logit or a Q-value this low is never chosen. -inf would make the entropy NaN.
BOUND_WEIGHT = 0.01  # This weights the penalty on a Gaussian's mean for leaving the action space.
LOG_STD_RANGE = -20, 2  # A squashed Gaussian's log deviation is clipped to this.
FLOOR_WEIGHT = 0.05  # This weights the penalty on discrete actions that have become too rare.
HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(Accelerated):
    """Takes `size` outputs of a network for each of N observations. Log-probabilities and entropies are [N]."""

    size: int
    learnt_way = "mean"

    def play(self, outputs: Tensor, deterministic: bool | None = None) -> Tensor:
        """Return raw actions: the best if `deterministic` is true, samples if it is false, and by default as learnt.

        Probabilities over discrete actions are sampled, since the best policy may be a mixed one, and the likeliest
        action alone may loop for ever. The noise on Q-values and on a Box serves only to explore, and is left out.
        """
        return self.sample(outputs)[0] if self.way(deterministic) == "sampled" else self.mode(outputs)

    def way(self, deterministic: bool | None = None) -> str:
        """Name what `play` does: "sampled", "greedy", "mean", or for unlike parts "sampled and mean" and the like."""
        if deterministic is None:
            return self.learnt_way
        return self.learnt_way.replace("sampled", "greedy") if deterministic else "sampled"

    def mode(self, outputs: Tensor) -> Tensor:
        """Return the best raw actions."""
        raise NotImplementedError

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the [N, choices] probabilities of the discrete choices, end to end as in an action mask."""
        return outputs[:, :0]

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return raw actions, and their log-probabilities if the distribution has any."""
        return self.mode(outputs), None

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def penalty(self, outputs: Tensor) -> Tensor | float:
        """Return [N] terms to add to a policy-gradient loss."""
        return 0.0

    def shortfall(self, outputs: Tensor, floor: Tensor) -> Tensor | float:
        """Return [N] terms: how far a legal discrete action's log-probability is below the floor, on average.

        The `floor` is a share of the probability that a uniform policy gives each legal action.
        """
        return 0.0


class Categorical(Distribution):
    """Makes K independent choices, for Discrete, MultiDiscrete and MultiBinary. The outputs are their logits."""

    learnt_way = "sampled"
    index: Tensor
    padding: Tensor

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.size = sum(counts)
        self.counts = np.array(counts, np.int64)
        self.shape = len(counts), max(counts)
        self.ragged = len(set(counts)) > 1
        sizes = torch.tensor(counts)[:, None]
        places = torch.arange(max(counts))
        self.register_buffer("index", sizes.cumsum(0) - sizes + places.minimum(sizes - 1), persistent=False)
        self.register_buffer("padding", torch.where(places < sizes, 0, 2 * ILLEGAL), persistent=False)

    def _split(self, logits: Tensor) -> Tensor:
        return logits[:, self.index] + self.padding if self.ragged else logits.reshape(-1, *self.shape)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._split(outputs).argmax(-1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat([logits.softmax(1) for logits in outputs.split(self.counts.tolist(), 1)], 1)

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.native and can_read(outputs) and outputs.shape[1:] == (self.size,):
            uniform = torch.rand(len(outputs), *self.shape, dtype=torch.float32)
            chosen, log_probs = _csample.categorical(outputs.numpy(), uniform.numpy(), self.counts)
            return torch.from_numpy(chosen), torch.from_numpy(log_probs)
        logits = self._split(outputs)
        # Another runtime's generator may give 1, whose infinite noise would choose an illegal action.
        gumbel = -(-torch.rand_like(logits).clamp(1e-30, 1 - 2**-24).log()).log()
        actions = (logits + gumbel).argmax(-1)
        return actions, logits.log_softmax(-1).gather(-1, actions[..., None]).sum((1, 2))

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        # With the samples on the last axis, the softmax is vectorised however few the actions are.
        log_probs = self._split(outputs).permute(1, 2, 0).contiguous().log_softmax(1)
        return log_probs.gather(1, actions.T[:, None].long()).sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))

    def shortfall(self, outputs: Tensor, floor: Tensor) -> Tensor:
        logits = self._split(outputs).permute(1, 2, 0).contiguous()
        legal = logits > ILLEGAL / 2
        counts = legal.sum(1, keepdim=True).clamp(min=1)
        return (((floor / counts).log() - logits.log_softmax(1)).relu() * legal / counts).sum((0, 1))


class Gaussian(Distribution):
    """The outputs are the means, and `log_std` is a parameter. `closed` is [2, K], true where a side has a bound."""

    closed: Tensor

    def __init__(self, closed: Tensor, std: float) -> None:
        super().__init__()
        self.size = closed.shape[1]
        self.log_std = nn.Parameter(torch.full((self.size,), math.log(std)))
        self.register_buffer("closed", closed.float(), persistent=False)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        log_std = self.log_std
        noise = torch.randn_like(outputs)
        log_probs = torch.addcmul(-HALF_LOG_TAU - log_std, noise, noise, value=-0.5).sum(1)
        return torch.addcmul(outputs, noise, log_std.exp()), log_probs

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        spread = self.log_std.sum() + HALF_LOG_TAU * self.size
        log_probs = ((actions - outputs).square() * (-0.5 * (-2 * self.log_std).exp())).sum(1) - spread
        return log_probs, (spread + 0.5 * self.size).expand(len(outputs))

    def penalty(self, outputs: Tensor) -> Tensor:
        """A mean far beyond a bound has every sample clipped alike, so no gradient would ever bring it back."""
        weights = BOUND_WEIGHT * torch.where(outputs < 0, self.closed[0], self.closed[1])
        return (weights * functional.softshrink(outputs, 1).square()).sum(1)


class Joint(Distribution):
    """Joins the independent parts of a Dict or a Tuple. Their raw actions, `widths` of each, lie side by side."""

    def __init__(self, parts: Sequence[Distribution], widths: Sequence[int]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.sizes = [part.size for part in parts]
        self.size = sum(self.sizes)
        self.widths = list(widths)
        self.learnt_way = " and ".join(sorted({part.learnt_way for part in parts}, reverse=True))

    def _split(self, outputs: Tensor) -> list[tuple[Distribution, Tensor]]:
        return list(zip(self.parts, outputs.split(self.sizes, 1), strict=True))  # type: ignore[arg-type]

    def play(self, outputs: Tensor, deterministic: bool | None = None) -> Tensor:
        return torch.cat([part.play(x, deterministic).float() for part, x in self._split(outputs)], 1)

    def mode(self, outputs: Tensor) -> Tensor:
        return self.play(outputs, deterministic=True)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat([part.probabilities(x) for part, x in self._split(outputs)], 1)

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probs = zip(*(part.sample(x) for part, x in self._split(outputs)), strict=True)
        return torch.cat([each.float() for each in actions], 1), torch.stack(log_probs).sum(0)

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self._split(outputs), actions.split(self.widths, 1), strict=True)
        log_probs, entropies = zip(*(part.log_prob_and_entropy(x, own) for (part, x), own in pairs), strict=True)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0)

    def penalty(self, outputs: Tensor) -> Tensor | float:
        return sum(part.penalty(x) for part, x in self._split(outputs))

    def shortfall(self, outputs: Tensor, floor: Tensor) -> Tensor | float:
        return sum(part.shortfall(x, floor) for part, x in self._split(outputs))


class SquashedGaussian(Distribution):
    """This is tanh of a Gaussian, whose means and log deviations are the outputs. Gradients flow through a sample."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = 2 * width
        self.noise: Tensor | None = None  # While a run acts, it may put here the noise of its search for a reward.

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.size // 2].tanh()

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, 1)
        log_std = log_std.clamp(*LOG_STD_RANGE)
        noise = self.noise
        if noise is None or noise.shape != log_std.shape:
            noise = torch.randn_like(log_std)
        x = torch.addcmul(mean, noise, log_std.exp())
        # log(1 - tanh²x) is 2·(log 2 - x - softplus(-2x)), which stays finite where tanh rounds to 1.
        terms = torch.addcmul(2 * (x + functional.softplus(-2 * x)) - log_std, noise, noise, value=-0.5)
        return x.tanh(), terms.sum(1) - (HALF_LOG_TAU + math.log(4)) * mean.shape[1]


class Deterministic(Distribution):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.tanh()


class EpsilonGreedy(Distribution):
    """The outputs are Q-values."""

    EVALUATION_EPSILON = 0.05
    learnt_way = "greedy"

    def __init__(self, count: int) -> None:
        super().__init__()
        self.size = count

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, keepdim=True)

    def sample(self, outputs: Tensor) -> tuple[Tensor, None]:
        return self.choose(outputs, self.EVALUATION_EPSILON), None

    def choose(self, q: Tensor, epsilon: Tensor | float) -> Tensor:
        """Take a random legal action with probability `epsilon`, and otherwise the best one."""
        rows, count = q.shape
        if self.native and can_read(q) and (not isinstance(epsilon, Tensor) or epsilon.ndim == 0):
            uniform = torch.rand(rows, count + 1, dtype=q.dtype).numpy()
            return torch.from_numpy(_csample.epsilon_greedy(q.numpy(), uniform, float(epsilon), ILLEGAL / 2))
        draws = torch.rand(rows, count + 1, device=q.device)
        return self.mode(torch.where(draws[:, -1:] < epsilon, draws[:, :-1] + (q > ILLEGAL / 2), q))
