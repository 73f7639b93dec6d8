"""Run the packed arm and then the stock one. This process loads no model, and so takes no memory from them."""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any

from snugpack.commands.bench.figures import Arm, Run, summarise
from snugpack.commands.bench.process import Died, isolated
from snugpack.errors import SnugpackError
from snugpack.notices import logger
from snugpack.settings.recipe import Recipe


def compare(recipe: Recipe, steps: int | None = None) -> dict[str, Any]:
    """``steps`` are timed after one to warm up. Without it, the device decides how many."""
    _refuse(recipe, steps)
    with tempfile.TemporaryDirectory(prefix="snugpack-bench-", ignore_cleanup_errors=True) as folder:
        logger.info("Timing the packed arm.")
        try:
            packed, run = isolated(partial(_arm, "packed_arm", recipe, folder, steps))
        except Died as end:
            if not end.killed:
                raise
            raise SnugpackError(
                "The system killed the packed arm, as it does when memory runs out. Set a lower packing.budget, "
                "or see what the model needs with snugpack plan."
            ) from None
        stock, notes = _stock(recipe, folder, run)
        unpadded, with_onednn = None, None
        if stock and recipe.task == "sft":
            logger.info("Timing the stock arm without padding.")
            unpadded = _stock_or_none(recipe, folder, run, None)
        if run.gains_by_onednn:
            logger.info("Timing the packed arm with oneDNN, which snugpack train uses on this processor.")
            with_onednn = isolated(partial(_arm, "packed_arm", recipe, folder, steps, True))[0]
    if recipe.packing.order == "grouped":
        notes.append("Both arms took the steps of packing.order=grouped. A stock run would draw others.")
    return summarise(run, stock, packed, notes, unpadded, with_onednn)


def _stock(recipe: Recipe, folder: str, run: Run) -> tuple[Arm | None, list[str]]:
    """Each try has a new process, in which nothing is left of the last."""
    micro_batch, notes = run.micro_batch, list[str]()
    logger.info("Timing the stock arm on the same steps.")
    while True:
        arm = _stock_or_none(recipe, folder, run, micro_batch)
        if arm:
            return arm, notes
        if micro_batch == 1:
            return None, ["The stock arm ran out of memory even with one sample in a micro-batch."]
        micro_batch = -(-micro_batch // 2)
        logger.warning(f"The stock arm ran out of memory. Halving its micro-batch to {micro_batch}.")
        notes = [
            f"The stock arm ran out of memory, so its micro-batch was halved from {run.micro_batch} to {micro_batch}. "
            "Its steps are the same."
        ]


def _stock_or_none(recipe: Recipe, folder: str, run: Run, micro_batch: int | None) -> Arm | None:
    try:
        return isolated(partial(_arm, "stock_arm", recipe, folder, run, micro_batch))
    except Died as end:
        if not end.killed:
            raise
        return None


def _arm(name: str, *arguments: Any) -> Any:
    with redirect_stdout(sys.stderr):  # standard output is for the result
        return getattr(import_module("snugpack.commands.bench.arms"), name)(*arguments)


def _refuse(recipe: Recipe, steps: int | None) -> None:
    if steps is not None and steps < 1:
        raise SnugpackError(f"--steps={steps} must be 1 or more.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SnugpackError("snugpack bench times one process on one device. Start it without a launcher.")
    engines = [name for name in ("fsdp", "deepspeed") if recipe.training.get(name)]
    if engines:
        raise SnugpackError(f"snugpack bench times one process on one device. Add training.{engines[0]}=null.")
