"""What ``snugpack plan`` shows of a folder of images."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from io import BytesIO
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from snugpack.diffusion.images.folder import Photo
from snugpack.plan.superbatches import Leftovers, superbatches
from snugpack.report.page import render
from snugpack.report.terminal import printable
from snugpack.vision.pixels import Size

_BUCKETS_ON_SCREEN = 12
_BUCKETS_ON_PAGE = 200
_THUMBNAILS = 600
_THUMBNAIL_HEIGHT = 112


@dataclass(frozen=True)
class Method:
    """An epoch under one way of handling leftovers."""

    name: str
    steps: int
    passes: int
    missed: int = 0
    repeated: int = 0


@dataclass(frozen=True, kw_only=True)
class Survey:
    buckets: dict[Size, list[Photo]]  # the fullest first
    methods: dict[str, Method]
    chosen: str
    batch_size: int
    budget: int
    held_out: int
    regularisation: int = 0  # how many of the samples preserve the prior
    trained_at: Size | None = None  # the model's own size

    @property
    def images(self) -> int:
        return sum(map(len, self.buckets.values()))

    @property
    def files(self) -> int:
        return len({photo.path for photos in self.buckets.values() for photo in photos})

    @property
    def cropped(self) -> float:
        return _cropped([photo for photos in self.buckets.values() for photo in photos])

    def summary(self) -> dict[str, Any]:
        return {
            "samples": self.images,
            "images": self.files,
            "regularisation_samples": self.regularisation,
            "trained_at": self.trained_at and "{}x{}".format(*self.trained_at),
            "eval_samples": self.held_out,
            "steps": self.methods[self.chosen].steps,
            "passes": self.methods[self.chosen].passes,
            "budget": self.budget,
            "buckets": {f"{width}x{height}": len(photos) for (width, height), photos in self.buckets.items()},
            "cropped": self.cropped,
            "methods": {key: asdict(method) for key, method in self.methods.items()},
        }

    def screen(self) -> RenderableType:
        buckets = _table("Bucket", "Images", "Left over", "Cropped")
        for (width, height), photos in list(self.buckets.items())[:_BUCKETS_ON_SCREEN]:
            over = len(photos) % self.batch_size
            buckets.add_row(f"{width}x{height}", f"{len(photos):,}", f"{over:,}", f"{_cropped(photos):.1%}")
        rest = list(self.buckets.values())[_BUCKETS_ON_SCREEN:]
        if rest:
            over, photos = sum(len(each) % self.batch_size for each in rest), [p for each in rest for p in each]
            buckets.add_row(f"{len(rest):,} more", f"{len(photos):,}", f"{over:,}", f"{_cropped(photos):.1%}")
        methods = _table("An epoch with", "Steps", "Passes", "Images missed", "Repeated")
        for key, method in self.methods.items():
            counts = (f"{count:,}" for count in (method.steps, method.passes, method.missed, method.repeated))
            mine = key == self.chosen
            methods.add_row(
                f"{method.name} (this run)" if mine else method.name, *counts, style="bold" if mine else None
            )
        return Group(Text(self._sentence()), "", buckets, "", methods)

    def page(self) -> str:
        shown = [
            (size, list({photo.path: photo for photo in photos}.values()))  # without repeats
            for size, photos in list(self.buckets.items())[:_BUCKETS_ON_PAGE]
        ]
        most = max(range(1, _THUMBNAILS + 1), key=lambda n: n * (sum(min(n, len(p)) for _, p in shown) <= _THUMBNAILS))
        with ThreadPoolExecutor(4) as pool:
            sheets = [
                {
                    "size": size,
                    "count": len(photos),
                    "cropped": _cropped(photos),
                    # The most cropped come first, because they are the ones to look at.
                    "thumbnails": list(pool.map(_thumbnail, sorted(photos, key=lambda p: -p.frame.cropped)[:most])),
                }
                for size, photos in shown
            ]
        return render("images.html", survey=self, summary=self._sentence(), sheets=sheets)

    def _sentence(self) -> str:
        held = f" {self.held_out:,} more held out." if self.held_out else ""
        repeats = f" With repeats, an epoch has {self.images:,}." if self.images > self.files else ""
        prior = f" Regularisation images make up {self.regularisation:,} of the epoch." if self.regularisation else ""
        own = " The model was trained at {}x{}.".format(*self.trained_at) if self.trained_at else ""
        return (
            f"{_count(self.files, 'image')} in {_count(len(self.buckets), 'bucket')}, "
            f"with {self.cropped:.1%} of the average image cropped.{repeats}{prior}{held}{own} "
            f"A step holds {_count(self.batch_size, 'image')}, and a pass up to {self.budget:,} pixels."
        )


def survey(
    photos: Sequence[Photo],
    *,
    batch_size: int,
    budget: int | None,
    seed: int,
    leftovers: Leftovers,
    one_at_a_time: bool,
    held_out: int,
) -> Survey:
    """Compare the ways to handle leftovers. With no budget given, a whole step is taken to fit in memory."""
    sizes = [photo.frame.size for photo in photos]
    budget = budget or batch_size * max(width * height for width, height in sizes)
    buckets = defaultdict(list)
    for photo in photos:
        buckets[photo.frame.size].append(photo)

    def planned(name: str, sizes: list[Size], leftovers: Leftovers, epochs: int = 1) -> Method:
        plans = [
            superbatches(sizes, batch_size, seed=seed, epoch=e, leftovers=leftovers, budget=budget)
            for e in range(epochs)
        ]
        used = [[index for step in steps for one in step for index in one] for steps in plans]
        seen, passes = round(fmean(len(set(each)) for each in used)), round(fmean(sum(map(len, p)) for p in plans))
        return Method(name, len(plans[0]), passes, missed=len(photos) - seen, repeated=len(used[0]) - seen)

    whole = [size for size, each in buckets.items() for _ in range(len(each) - len(each) % batch_size)]
    mixed = planned("superbatches", sizes, "mix")
    methods = {
        "mix": mixed,
        "accumulate": Method("batch 1 with accumulation", mixed.steps, len(photos)),
        "drop": planned("leftovers dropped", whole, "mix"),
        "resample": planned("leftovers resampled", sizes, "resample", epochs=min(200, 1 + 50_000 // len(photos))),
    }
    if one_at_a_time and leftovers == "resample":
        methods["resample"] = replace(methods["resample"], passes=mixed.steps * batch_size)
    chosen = "accumulate" if one_at_a_time and leftovers == "mix" else leftovers
    fullest = dict(sorted(buckets.items(), key=lambda item: (-len(item[1]), item[0])))
    return Survey(
        buckets=fullest, methods=methods, chosen=chosen, batch_size=batch_size, budget=budget, held_out=held_out
    )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _cropped(photos: Sequence[Photo]) -> float:
    return fmean(photo.frame.cropped for photo in photos)


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)


def _thumbnail(photo: Photo) -> dict[str, Any]:
    image, file = photo.render(within=(4 * _THUMBNAIL_HEIGHT, _THUMBNAIL_HEIGHT)), BytesIO()
    image.save(file, "JPEG", quality=85)
    name, caption = printable(photo.path.name), printable(photo.caption or "")
    return {"frame": photo.frame, "name": name, "caption": caption, "jpeg": b64encode(file.getvalue()).decode()}
