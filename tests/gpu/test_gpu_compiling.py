import pandas as pd
import pytest
from gpu.variants import VARIANTS

import factorlens as fl


@pytest.mark.filterwarnings("error:torch.compile failed", "error:A step could not be recorded")
@pytest.mark.parametrize(("n_context", "precision"), [(5, "bf16"), ((2, 5), "fp32")])
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("lstm", "planted")])
def test_compiled_training_gives_the_same_losses(real_device, name, n_context, precision):
    """On CUDA the compiled blocks are inside the replayed graphs."""
    options = {"steps": 20, "n_context": n_context, "precision": precision, "batch_size": 16}

    def history(compile):
        model = VARIANTS[name]()
        run = fl.train(
            model, model.task, device=real_device, compile=compile, progress=False, **options
        )
        return run.history

    plain, compiled = history(False), history(True)
    pd.testing.assert_frame_equal(compiled, plain, rtol=0.05 if precision == "bf16" else 2e-3)
