"""An exam for the audit: small models whose mechanism is known by construction.

`EXAM` maps a name to a function that builds the model's `Record`.
`python tests/exam_models.py [NAME ...]` trains the weights again, in about 10 seconds a model, and
`test_exam_models.py` checks every claim without the audit.
"""

import sys
from functools import partial

from exam.hand_set import HAND_SET
from exam.trained import TRAINED

DESIGNS = {**TRAINED, **HAND_SET}
EXAM = {name: partial(design.build, name) for name, design in DESIGNS.items()}

if __name__ == "__main__":
    for name in sys.argv[1:] or TRAINED:
        if name not in TRAINED:
            sys.exit(f"{name!r} is not a trained model. Choose from: {', '.join(TRAINED)}")
        print(f"Training {name}", flush=True)
        TRAINED[name].train(name)
