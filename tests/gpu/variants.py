"""Every kind of model, and each variant that takes a path of its own."""

import factorlens as fl
from helpers import classification, regression, tiny


def small(kind, task=classification, **overrides):
    return lambda: tiny(kind, task(), **{"n_layers": 1, **overrides})


VARIANTS = {
    "implicit": small("implicit", n_layers=2),
    "explicit_mlp": small("explicit_mlp"),
    "explicit_transformer": small("explicit_transformer", predictor_layers=1),
    "gpt2": small("gpt2"),
    "lstm": small("lstm", n_layers=2),
    "known_decoder": small("known_decoder", regression),
    "known_latent": small("explicit_mlp", known_latent=True),
    "explicit_auxiliary": small("explicit_mlp", auxiliary_weight=1.0),
    "causal_auxiliary": small("gpt2", auxiliary_weight=0.1),
    "next_token": small("next_token", lambda: fl.make_task("mess3"), positions="rotary"),
    "constructed": lambda: fl.make_model("constructed", classification()).untrained(0),
    "planted": lambda: fl.make_model("planted", regression(dim=6, n_context=12)),
}
