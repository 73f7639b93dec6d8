import pytest
import torch

from snugpack.diffusion.images.folder import Rules, read_folder
from snugpack.diffusion.latents import Latents
from tests.diffusion import tiny

CPU = torch.device("cpu")


@pytest.fixture
def filled(tmp_path):
    folder, vae = tiny.write_images(tmp_path / "images", [(24, 16)] * 2), tiny.pipeline("sd1").vae
    latents = Latents(tmp_path / "cache", vae, 4)
    latents.fill(read_folder(folder, Rules(snap=8)), CPU)
    return folder, vae, latents


def draws(latents, folder):
    return {p.path.name: latents.draw(p, torch.Generator().manual_seed(0)) for p in read_folder(folder, Rules(snap=8))}


def test_latents_follow_the_content_when_files_swap_names(filled):
    folder, _, latents = filled
    before = draws(latents, folder)
    for old, new in ("0.png", "x.png"), ("1.png", "0.png"), ("x.png", "1.png"):
        (folder / old).rename(folder / new)
    after = draws(latents, folder)
    assert torch.equal(after["0.png"], before["1.png"]) and not torch.equal(after["0.png"], before["0.png"])


def test_new_content_under_an_old_name_is_encoded_again(filled):
    folder, _, latents = filled
    tiny.write_images(folder, [(24, 16)], seed=1)
    assert [photo.path.name for photo in latents.missing(read_folder(folder, Rules(snap=8)))] == ["0.png"]


@pytest.mark.parametrize("rules", [Rules(snap=16), Rules(snap=8, max_pixels=200), Rules(snap=8, background=(0, 0, 0))])
def test_another_frame_or_background_is_encoded_again(filled, rules):
    folder, _, latents = filled
    assert len(latents.missing(read_folder(folder, rules))) == 2


def test_the_cache_belongs_to_the_autoencoders_weights(filled, tmp_path):
    folder, vae, _ = filled
    photos = read_folder(folder, Rules(snap=8))
    assert not Latents(tmp_path / "cache", tiny.pipeline("sd1").vae, 4).missing(photos)
    vae.encoder.conv_in.bias.data += 1
    assert Latents(tmp_path / "cache", vae, 4).missing(photos) == photos


@pytest.mark.parametrize("ending", [b"", bytes(8)], ids=["cut", "zeroed"])
def test_a_damaged_entry_is_replaced(filled, tmp_path, ending):
    folder, _, latents = filled
    before = draws(latents, folder)
    for path in (tmp_path / "cache").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-8] + ending)
    latents.fill(read_folder(folder, Rules(snap=8)), CPU)
    assert all(torch.equal(latent, before[name]) for name, latent in draws(latents, folder).items())
