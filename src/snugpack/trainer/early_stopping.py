"""Stop when evaluations no longer improve, and keep the best weights."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.settings.recipe import EarlyStopping


def early_stopping_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Return the ``training.*`` values that it needs, beside those ``given``."""
    strategy = given.get("eval_strategy", "steps" if given.get("eval_steps") else "epoch")
    if strategy == "no":
        raise SnugpackError("early_stopping.patience counts evaluations. Remove training.eval_strategy=no.")
    return {
        "eval_strategy": strategy,
        "save_strategy": strategy,
        "save_steps": given.get("eval_steps") or given.get("logging_steps", 1),
        "save_total_limit": 2,
        "metric_for_best_model": "loss",
        "load_best_model_at_end": given.get("save_strategy") != "no",
    }


class EarlyStop(TrainerCallback):
    """It counts from the run's log, so that a resumed run stops where the unbroken one would."""

    def __init__(self, settings: EarlyStopping) -> None:
        self._settings = settings

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_training_stop |= self._waited(args, state) >= self._settings.patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **logs: Any) -> None:
        name = _metric(args)
        if name not in logs["metrics"]:
            raise SnugpackError(
                f"training.metric_for_best_model: there is no {name}, only {', '.join(logs['metrics'])}."
            )
        if control.should_training_stop or not state.global_step:
            return
        waited = self._waited(args, state)
        control.should_save |= args.load_best_model_at_end and not waited
        if waited >= self._settings.patience:
            logger.info(
                f"Stopping early at step {state.global_step:,}: {name} has not improved in {waited} evaluation(s)."
            )
            control.should_training_stop = True

    def _waited(self, args: TrainingArguments, state: TrainerState) -> int:
        """Count the evaluations since the last one that improved. That of the untrained model does not count."""
        name, sign = _metric(args), -1 if args.greater_is_better else 1
        values = {entry["step"]: sign * entry[name] for entry in state.log_history if name in entry and entry["step"]}
        best, waited = float("inf"), 0
        for value in values.values():
            best, waited = (value, 0) if value < best - self._settings.threshold else (best, waited + 1)
        return waited


def _metric(args: TrainingArguments) -> str:
    return f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
