"""``training.push_to_hub``: upload the run's folder once it is finished, and checkpoints only if that is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import TrainerCallback, TrainerState, TrainingArguments

from snugpack.errors import SnugpackError, first_line
from snugpack.notices import say_once
from snugpack.private.models import hub_errors
from snugpack.run.folder import SET_ASIDE

_LOCAL = [".*", "checkpoint-*", f"{SET_ASIDE}*", "runs/*"]  # the lock, checkpoints, and TensorBoard's logs
_PROGRESS = ["optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "global_step*"]


class Upload(TrainerCallback):
    """Making it makes the repository, so that a wrong name or token shows before training.

    ``training`` is the recipe's section. The trainer never gets the token, and so cannot save it.
    """

    def __init__(self, training: dict[str, Any], folder: Path) -> None:
        self._api, self._folder = HfApi(token=training.get("hub_token")), folder
        self._revision, self._strategy = training.get("hub_revision"), training.get("hub_strategy", "end")
        self._name = training.get("hub_model_id") or folder.absolute().name
        with self._explained("Check training.hub_model_id, and log in with: hf auth login"):
            private = training.get("hub_private_repo") is not False
            self._name = self._api.create_repo(self._name, private=private, exist_ok=True).repo_id
            if self._revision:
                self._api.create_branch(self._name, branch=self._revision, exist_ok=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if self._strategy == "end":
            return
        checkpoint = self._folder / f"checkpoint-{state.global_step}"
        place = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(self._strategy)
        try:
            with self._explained("The run goes on."):
                left = [] if place else _PROGRESS
                self._send(checkpoint, f"Step {state.global_step}", path_in_repo=place, ignore_patterns=left)
        except SnugpackError as error:
            say_once(str(error))

    def finish(self) -> str:
        """Return the repository's name."""
        remedy = f"The model is in {self._folder}. Repeat the command with training.resume_from_checkpoint=true."
        with self._explained(remedy):
            self._send(self._folder, "End of training", ignore_patterns=list(_LOCAL))
        return self._name

    def _send(self, folder: Path, message: str, **options: Any) -> None:
        self._api.upload_folder(
            repo_id=self._name, folder_path=str(folder), commit_message=message, revision=self._revision, **options
        )

    @contextmanager
    def _explained(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except hub_errors() as error:
            reason = first_line(error).rstrip(".")
            raise SnugpackError(f"Cannot upload to {self._name}: {reason}. {remedy}") from None
