"""Each benchmark runs at a tiny size, so its checks of agreement with the peers do too."""

from importlib import import_module

import pytest
import torch
from run import NAMES

from harness import Setup


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_trial_prints_its_figures(name, capsys):
    import_module(f"bench_{name}").run(Setup(torch.device("cpu"), trial=True))
    assert any(character.isdigit() for character in capsys.readouterr().out)
