"""The exam's models have the mechanisms claimed for them. Nothing here uses the audit."""

import pytest
import torch
from exam.checks import measure
from exam_models import DESIGNS, EXAM


@pytest.mark.parametrize("name", EXAM)
@pytest.mark.parametrize(("n_context", "n_query"), [(1, 1), (5, 3), (30, 2)])
def test_a_model_answers_each_query_on_its_own(name, n_context, n_query):
    record, format = EXAM[name](), DESIGNS[name].format
    episodes = record.task.sample(4, n_context=n_context, n_query=n_query, seed=0)
    answers = record.model(episodes)
    assert answers.shape[:2] == (4, n_query)
    tokens = format.tokens(episodes)
    only_last = torch.cat([tokens[:, :-n_query], tokens[:, -1:]], 1)
    torch.testing.assert_close(record.model.model(only_last), answers[:, -1:], atol=1e-4, rtol=1e-4)
    assert DESIGNS[name].network()(tokens).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAM)
def test_a_model_has_its_mechanism(name):
    record = EXAM[name]()
    found = measure(record, DESIGNS[name].format)
    assert found["skill"] > (0.4 if record.is_trained else 0.2)
    if record.acceptable == {"ignored"}:
        assert found["moves"] < 0.001
        assert found["in_holders"] > 0.9
        return

    assert found["moves"] > 0.4
    if record.acceptable == {"summary"}:
        assert found["by_holders"] > 0.85
        assert found["in_holders"] > 0.6
        return

    # Models without attention have no `unheard` or `transplanted`.
    assert max(found["by_holders"], found["by_two"]) < 0.3
    if record.acceptable == {"distributed"}:
        assert found.get("unheard", 0) < 0.2
        return

    assert found.get("unheard", 1) > 0.99
    kept = found.get("transplanted", found["skill"]) / found["skill"]
    if record.acceptable == {"examples"}:
        assert kept < 0.5 or "transplanted" not in found
    elif record.acceptable == {"evidence"}:
        assert kept > 0.95
        assert found["in_raw"] < 0.1
        assert found["in_examples"] > 0.5
    else:
        assert kept > 0.95
        assert found["in_raw"] > 0.9
