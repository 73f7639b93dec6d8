"""Follow a ``transformers.Trainer``, to learn each step's rows and the labels that it may keep from its model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import transformers

from snugpack.calls import trl
from snugpack.calls.block import Block
from snugpack.calls.lookahead import Lookahead, calls_in
from snugpack.private.trainer import SCORING_METHOD


@contextmanager
def following(trainer: transformers.Trainer, models: Block) -> Iterator[None]:
    """Within the block, the trainer's methods are wrapped on the object itself, so a subclass's own are too."""
    follower = _Follower(trainer, models)
    wrappers: dict[str, Callable[..., Any]] = {
        "get_batch_samples": follower.get_batch_samples,
        "training_step": follower.training_step,
        "compute_loss": follower.compute_loss,
        SCORING_METHOD: follower.score,
    }
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            if hasattr(trainer, name):
                stack.enter_context(_wrapped(trainer, name, wrapper))
        trainer.add_callback(follower)
        stack.callback(trainer.remove_callback, follower)
        yield


@contextmanager
def _wrapped(trainer: transformers.Trainer, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """If the program replaces the method meanwhile, its own stays, and ours only passes calls on."""
    stock, own, is_open = getattr(trainer, name), vars(trainer).get(name), True

    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs) if is_open else stock(*args, **kwargs)

    setattr(trainer, name, wrapped)
    try:
        yield
    finally:
        is_open = False
        if vars(trainer).get(name) is wrapped:
            delattr(trainer, name)
            if own is not None:
                setattr(trainer, name, own)


class _Follower(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer, models: Block) -> None:
        self._trainer, self._models = trainer, models
        self._left = 0  # the step's micro-batches that are not done
        self._generated: list[Any] = []  # those of an online trainer that have been announced

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._models.wrap()  # model_init has made another

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._end_step()  # a callback may have stopped the run in mid-step

    def get_batch_samples(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._end_step()
        batches, items = stock(*args, **kwargs)
        self._left = len(batches)
        self._announce(batches)
        return batches, items

    def training_step(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            loss = stock(*args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        self._left -= 1
        if self._left <= 0:
            self._end_step()
        return loss

    def compute_loss(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        if self._left > 0 and not any(inputs is one for one in self._generated):
            coming = trl.generated_from(self._trainer, inputs)[: self._left]
            if coming:
                self._announce(coming)
                self._generated = coming
        with self._models.expecting(inputs if isinstance(inputs, Mapping) else {}):
            return stock(*args, **kwargs)

    def score(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A reference or old-policy pass over a generation batch is a step of its own, between those that train."""
        batch, rows = trl.scored_rows(*args, **kwargs)
        if not rows or torch.is_grad_enabled():
            return stock(*args, **kwargs)
        self._generated = []
        calls = [part for call in calls_in(batch) for part in call.in_parts(rows)]
        with self._models.step(Lookahead(calls, len(calls), trains=False)):
            return stock(*args, **kwargs)

    def _announce(self, batches: list[Any]) -> None:
        self._models.begin_step(Lookahead((call for batch in batches for call in calls_in(batch)), len(batches)))

    def _end_step(self) -> None:
        self._left, self._generated = 0, []
        self._models.end_step()
