import platform

import pytest

from helpers import run_python

COUNT_FAULTS = """
import resource
import factorlens as fl

task, faults = fl.make_task("linear_regression", n_context=40), []
def count(progress):
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
model = fl.make_model("gpt2", task, n_layers=6, d_model=128, d_mlp=512)
fl.train(model, task, steps=12, batch_size=32, callbacks=[count], device="cpu", progress=False)
print(sorted(after - before for before, after in zip(faults, faults[1:]))[6])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_a_step_reuses_the_pages_of_the_last_one():
    assert int(run_python(COUNT_FAULTS).stdout) < 2000  # without the anchor, over 14,000
