"""The text that each image is trained with: checked once, and varied in each epoch if that is asked for."""

from dataclasses import replace
from random import Random

from snugpack.diffusion.examples import Example
from snugpack.diffusion.images.folder import Photo, refuse
from snugpack.diffusion.prompts import Ids, Prompts
from snugpack.notices import say_once
from snugpack.settings.diffusion import Diffusion
from snugpack.settings.recipe import Recipe


def captioned(photos: list[Photo], recipe: Recipe, prompts: Prompts, *, prior: bool = False) -> list[Example]:
    """Regularisation images stand for what the model knew before, so they never get the word that it learns."""
    token, default = (None, None) if prior else (recipe.diffusion.token, recipe.diffusion.caption)
    if default is None:
        default = f"a photo of {token}" if token else ""
        bare = [photo for photo in photos if photo.caption is None]
        if bare:
            remedy = "Name their folder as in 1_cat." if prior else f"Using diffusion.caption={default!r}."
            say_once(f"{len(bare):,} image(s) have no caption, such as {bare[0].path}. {remedy}")
    examples = [Example(replace(photo, caption=photo.caption or default), prior=prior) for photo in photos]

    if token and (without := [each.photo for each in examples if not prompts.has_token(each.caption)]):
        say_once(f"{len(without):,} caption(s) lack {token}, such as that of {without[0].path}. It is put in front.")
        fixed = {photo: replace(photo, caption=f"{token}, {photo.caption}".removesuffix(", ")) for photo in without}
        examples = [Example(fixed[each.photo], prefixed=True) if each.photo in fixed else each for each in examples]

    examples = [replace(each, ids=prompts.ids(each.caption)) for each in _fitting(examples, recipe, prompts)]
    if token:
        cut = [example.photo.path for example in examples if not _has_word(example.ids)]
        refuse([f"{path} loses {token} when its caption is truncated" for path in cut], "Put the word earlier.")
    return examples


def varied(example: Example, key: str, settings: Diffusion, prompts: Prompts) -> Ids:
    """Return the caption for one use of an image, which ``key`` identifies. Each option draws apart from the others."""
    if settings.caption_dropout_rate and Random(f"{key} dropout").random() < settings.caption_dropout_rate:
        return prompts.ids("")
    if not settings.shuffle_caption:
        return example.ids
    tags, draws = list(filter(None, map(str.strip, example.caption.split(",")))), Random(f"{key} tags")
    kept = settings.keep_tokens + example.prefixed
    text = ", ".join([*tags[:kept], *sorted(tags[kept:], key=lambda _: draws.random())])
    ids = prompts.ids(text)
    # Another order can take a token more, or move the new word to where it is cut off.
    overflows = prompts.length(text) > prompts.room >= prompts.length(example.caption)
    return example.ids if overflows or _has_word(ids) != _has_word(example.ids) else ids


def _fitting(examples: list[Example], recipe: Recipe, prompts: Prompts) -> list[Example]:
    too_long, lengths = recipe.data.too_long, [prompts.length(example.caption) for example in examples]
    long = [(each.photo.path, length) for each, length in zip(examples, lengths, strict=True) if length > prompts.room]
    if not long:
        return examples
    if too_long not in ("truncate", "drop") or (too_long == "drop" and len(long) == len(examples)):
        enough = prompts.chunks_for(max(lengths)) * prompts.chunk
        refuse(
            [f"{path} has a caption of {length:,} tokens" for path, length in long],
            f"The model reads {prompts.room}. Set diffusion.max_token_length={enough} to encode them in chunks, "
            "shorten them, or set data.too_long=truncate or drop.",
        )
    done = "dropped" if too_long == "drop" else "truncated"
    say_once(f"{len(long):,} caption(s) are over {prompts.room} tokens and are {done}, such as that of {long[0][0]}.")
    return [
        each for each, length in zip(examples, lengths, strict=True) if too_long != "drop" or length <= prompts.room
    ]


def _has_word(ids: Ids) -> bool:
    return min(map(min, ids)) < 0
