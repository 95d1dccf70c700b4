"""The tasks that the exam's models solve, beside the built-in ones."""

# ruff: noqa: RUF012

import torch

import factorlens as fl


def corrupt(labels, n_classes, rate, draw):
    is_wrong = draw.uniform(*labels.shape) < rate
    return torch.where(is_wrong, draw.integers(n_classes, *labels.shape), labels)


def balanced(n_keys, shape, draw):
    """Keys in a random order, each about equally often."""
    order = draw.uniform(*shape).argsort(-1)
    return (order + draw.integers(n_keys, shape[0], 1)) % n_keys


class Shift(fl.Task):
    """A shift cipher with wrong labels, so that no one example settles the shift."""

    latents = {"shift": fl.Categorical(5)}
    x = fl.Categorical(5)
    y = fl.Categorical(5)
    n_context = 10

    def sample_latents(self, batch, draw):
        return {"shift": draw.integers(5, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(5, *shape)

    def g(self, x, latents):
        return (x + latents["shift"][:, None]) % 5

    def sample_outputs(self, x, latents, draw):
        return corrupt(self.g(x, latents), 5, 0.25, draw)


class RunningTotal(fl.Task):
    """A shift cipher whose examples show running totals, so that one alone says nothing."""

    latents = {"shift": fl.Categorical(3)}
    x = fl.Categorical(3)
    y = fl.Categorical(3)
    n_context = 12

    def sample_latents(self, batch, draw):
        return {"shift": draw.integers(3, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(3, *shape)

    def g(self, x, latents):
        return (x + latents["shift"][:, None]) % 3

    def sample_examples(self, batch, n_context, n_query, latents, draw):
        x = self.sample_inputs((batch, n_context + n_query), latents, draw)
        y = self.g(x, latents)
        steps = corrupt(y[:, :n_context], 3, 0.3, draw)
        totals = (draw.integers(3, batch, 1) + steps.cumsum(1)) % 3
        return x, torch.cat([totals, y[:, n_context:]], 1)


class ModularLine(fl.Task):
    """A line modulo 7. One example says nothing about the slope."""

    latents = {"slope": fl.Categorical(7), "offset": fl.Categorical(7)}
    x = fl.Categorical(7)
    y = fl.Categorical(7)
    n_context = 14

    def sample_latents(self, batch, draw):
        return {"slope": draw.integers(7, batch), "offset": draw.integers(7, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(7, *shape)

    def g(self, x, latents):
        return (latents["slope"][:, None] * x + latents["offset"][:, None]) % 7

    def sample_outputs(self, x, latents, draw):
        return corrupt(self.g(x, latents), 7, 0.15, draw)


class Table(fl.Task):
    """Each of six keys has a label of its own."""

    latents = {"table": fl.Categorical(4, 6)}
    x = fl.Categorical(6)
    y = fl.Categorical(4)
    n_context = 12

    def sample_latents(self, batch, draw):
        return {"table": draw.integers(4, batch, 6)}

    def sample_inputs(self, shape, latents, draw):
        return balanced(6, shape, draw)

    def g(self, x, latents):
        return latents["table"].gather(1, x)


class TwoHops(fl.Task):
    """Examples give people's towns (x < 4) and towns' colours. Queries ask people's colours."""

    latents = {"towns": fl.Categorical(4, 4), "colours": fl.Categorical(4, 4)}
    x = fl.Categorical(12)
    y = fl.Categorical(4)
    n_context = 16

    def sample_latents(self, batch, draw):
        return {"towns": draw.integers(4, batch, 4), "colours": draw.integers(4, batch, 4)}

    def sample_inputs(self, shape, latents, draw):
        return balanced(8, shape, draw)

    def sample_queries(self, shape, latents, draw):
        return 8 + draw.integers(4, *shape)

    def g(self, x, latents):
        towns, colours = latents["towns"], latents["colours"]
        return torch.cat([towns, colours, colours.gather(1, towns)], 1).gather(1, x)


class Curve(fl.Task):
    """Straight lines between eight random heights."""

    latents = {"heights": fl.Continuous(8)}
    x = fl.Continuous(1)
    y = fl.Continuous(1)
    n_context = 20

    def sample_latents(self, batch, draw):
        return {"heights": draw.normal(batch, 8)}

    def sample_inputs(self, shape, latents, draw):
        return 4 * draw.uniform(*shape, 1) - 2

    def g(self, x, latents):
        knots = torch.linspace(-2, 2, 8, device=x.device)
        weights = (1 - (x - knots).abs() * 7 / 4).relu()
        return weights @ latents["heights"][..., None]


class Offset(fl.Task):
    """y = x + offset, with much noise."""

    latents = {"offset": fl.Continuous(2)}
    x = fl.Continuous(2)
    y = fl.Continuous(2)
    n_context = 12

    def sample_latents(self, batch, draw):
        return {"offset": draw.normal(batch, 2)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 2)

    def g(self, x, latents):
        return x + latents["offset"][:, None]

    def sample_outputs(self, x, latents, draw):
        return self.g(x, latents) + 0.5 * draw.normal(*x.shape)


class Delayed(fl.Task):
    """Linear regression in which each example shows the response to the one before."""

    latents = {"w": fl.Continuous(2)}
    x = fl.Continuous(2)
    y = fl.Continuous(1)
    n_context = 16

    def sample_latents(self, batch, draw):
        return {"w": draw.normal(batch, 2)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 2)

    def g(self, x, latents):
        return x @ latents["w"][..., None]

    def sample_examples(self, batch, n_context, n_query, latents, draw):
        x = self.sample_inputs((batch, 1 + n_context + n_query), latents, draw)
        y = self.g(x, latents)
        return x[:, 1:], torch.cat([y[:, :n_context], y[:, 1 + n_context :]], 1)


class Cued(fl.Task):
    """y = w x[0]. In the examples only, x[1] is also y or -y, as the cue says."""

    latents = {"w": fl.Continuous(), "cue": fl.Categorical(2)}
    x = fl.Continuous(2)
    y = fl.Continuous(1)
    n_context = 12

    def sample_latents(self, batch, draw):
        size = 0.5 + draw.uniform(batch)
        return {"w": size * (2 * draw.integers(2, batch) - 1), "cue": draw.integers(2, batch)}

    def sample_inputs(self, shape, latents, draw):
        core = draw.normal(*shape)
        slope = (2 * latents["cue"] - 1) * latents["w"]
        return torch.stack([core, slope[:, None] * core + 0.3 * draw.normal(*shape)], -1)

    def sample_queries(self, shape, latents, draw):
        return draw.normal(*shape, 2)

    def g(self, x, latents):
        return latents["w"][:, None, None] * x[..., :1]


class TwoSlopes(fl.Task):
    """A line through the origin, with one slope on the left and another on the right."""

    latents = {"left": fl.Continuous(), "right": fl.Continuous()}
    x = fl.Continuous(1)
    y = fl.Continuous(1)
    n_context = 12

    def sample_latents(self, batch, draw):
        return {"left": draw.normal(batch), "right": draw.normal(batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 1)

    def g(self, x, latents):
        left, right = latents["left"][:, None, None], latents["right"][:, None, None]
        return x * torch.where(x < 0, left, right)
