"""Ctrl-C, SIGTERM and SIGHUP finish the step and save a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import SaveStrategy

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(BaseException):
    """Leaves the stock loop once the checkpoint is saved. Its own way out would evaluate, and delete checkpoints."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class Interrupt(TrainerCallback):
    """A second Ctrl-C stops at once. The other signals may be repeated, as shells and launchers do."""

    def __init__(self) -> None:
        self._asked = self._agreed = 0
        self._after_evaluation = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        heard = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        # nohup has asked for SIGHUP to be ignored.
        heard = [number for number in heard if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._ask) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _ask(self, number: int, _: Any) -> None:
        if not self._asked:
            self._asked = number
            with suppress(OSError):
                os.write(2, b"\nFinishing this step and saving a checkpoint. Ctrl-C now stops at once.\n")
        elif number == signal.SIGINT and "RANK" not in os.environ:  # a launcher passes on what the terminal sent
            raise KeyboardInterrupt

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        last = state.global_step >= state.max_steps
        self._agreed = 0 if last else max(gather_object([self._asked]))
        if self._agreed:
            control.should_save, args.save_only_model = True, False
            if args.save_strategy == SaveStrategy.BEST:  # which would overrule this after an evaluation
                args.save_strategy = SaveStrategy.STEPS
        # A run that resumes at the end of an epoch goes straight to the next, so the epoch's evaluation comes first.
        if control.should_save and args.eval_strategy == "epoch" and (last or float(state.epoch).is_integer()):
            control.should_save, self._after_evaluation = False, True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save |= self._after_evaluation
        self._after_evaluation = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._agreed:
            raise Interrupted(self._agreed)
