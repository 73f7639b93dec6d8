import numpy as np
import pytest

from snugpack.plan.masking import Masking

ORDINARY = np.arange(1000) >= 5


def masking(seed=0, probability=0.15):
    return Masking(probability=probability, mask_id=4, ordinary=ORDINARY, seed=seed)


def test_tokens_are_chosen_and_replaced_in_berts_proportions_and_special_ones_never():
    tokens = np.random.default_rng(0).integers(0, 1000, 400_000)
    shown, at = masking().apply(tokens, epoch=0, row=0)
    assert len(at) / ORDINARY[tokens].sum() == pytest.approx(0.15, abs=0.003)
    assert np.mean(shown[at] == 4) == pytest.approx(0.8, abs=0.01)
    assert np.mean(shown[at] == tokens[at]) == pytest.approx(0.1, abs=0.01)
    assert ORDINARY[tokens[at]].all()
    assert shown[at].min() == 4
    assert np.array_equal(np.delete(shown, at), np.delete(tokens, at))


def test_the_draw_changes_with_seed_epoch_and_row_and_with_nothing_else():
    tokens = np.arange(5, 205)
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    draws = [tuple(masking(seed).apply(tokens, epoch=epoch, row=row)[0]) for seed, epoch, row in keys * 2]
    assert draws[:4] == draws[4:]
    assert len(set(draws)) == 4


def test_a_short_sample_has_something_to_predict_unless_all_is_special():
    for row in range(20):
        assert masking(probability=0.01).apply(np.array([0, 7, 2]), epoch=0, row=row)[1].tolist() == [1]
    assert not len(masking().apply(np.array([0, 2]), epoch=0, row=0)[1])
