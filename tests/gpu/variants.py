"""Every kind of model, and each variant that takes a path of its own."""

import factorlens as fl
from helpers import KINDS, classification, regression, tiny

VARIANTS = {
    **{kind: lambda kind=kind: tiny(kind, classification()) for kind in (*KINDS, "lstm")},
    "known_decoder": lambda: tiny("known_decoder", regression()),
    "known_latent": lambda: tiny("explicit_mlp", classification(), known_latent=True),
    "explicit_auxiliary": lambda: tiny("explicit_mlp", classification(), auxiliary_weight=1.0),
    "causal_auxiliary": lambda: tiny("gpt2", classification(), auxiliary_weight=0.1),
    "constructed": lambda: fl.make_model("constructed", classification()).untrained(0),
    "planted": lambda: fl.make_model("planted", regression(dim=6, n_context=12)),
}
