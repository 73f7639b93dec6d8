"""A gist file serves its checkpoint on every device, whichever precision that loads it in."""

from dataclasses import replace

import pytest
import torch

from snugpack import SnugpackError
from snugpack.gist import GistModel
from snugpack.gist.inference.fingerprint import fingerprint


@pytest.mark.parametrize("adapter", [False, True])
def test_gists_of_any_precision_serve_in_any_other(adapter, checkpoint, train, monkeypatch):
    folder, models = train("model.lora.rank=2") if adapter else checkpoint, []
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        monkeypatch.setattr("snugpack.models.loading.inference_dtype", lambda device, dtype=dtype: dtype)
        models.append(GistModel.load(folder))
    made = [model.compress([{"name": "now"}]) for model in models]
    assert len({gists.fingerprint for gists in made}) == 1
    decoder = models[-1]._decoder
    as_released = replace(made[-1], fingerprint=fingerprint(decoder.model, decoder.formatter.scheme))
    assert as_released.fingerprint != made[-1].fingerprint
    for model in models:
        for gists in made[0], made[-1], as_released:
            assert model.call(gists, "a", max_new_tokens=1).name == "now"
        with pytest.raises(SnugpackError, match="another model"):
            model.call(replace(made[0], fingerprint="0" * 64), "a")
