"""Options of the stock trainer whose result passes cannot reproduce."""

from collections.abc import Iterator

import transformers

from snugpack.errors import SnugpackError


def refuse_inexact(trainer: transformers.Trainer) -> None:
    for option, reason in _inexact(trainer):
        raise SnugpackError(f"{option} cannot be used with snugpack: {reason}. Remove it, or use transformers.Trainer.")


def _inexact(trainer: transformers.Trainer) -> Iterator[tuple[str, str]]:
    args = trainer.args
    if trainer.compute_loss_func is not None:
        yield "compute_loss_func", "it needs every logit of a padded batch (snugpack.logprobs serves other losses)"
    if type(trainer).compute_loss is not transformers.Trainer.compute_loss:
        yield "A subclass's compute_loss", "passes would not call it (snugpack.logprobs serves other losses)"
    if args.label_smoothing_factor:
        yield "label_smoothing_factor", "passes compute plain cross-entropy"
    if args.neftune_noise_alpha is not None:
        yield "neftune_noise_alpha", "its noise is scaled by the padded length of a row"
    optimiser = getattr(args.optim, "value", args.optim)
    if "lomo" in optimiser or "layerwise" in optimiser:
        yield f"optim={optimiser}", "it updates weights during backward, which would be once for each pass"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "it changes the step, and the budget already keeps memory in bounds"
    if args.world_size > 1 and not args.average_tokens_across_devices:
        yield (
            "average_tokens_across_devices=False",
            "a step's samples are dealt anew, so no process has a mean of its own",
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        yield "parallelism_config", "only data parallelism (DDP, FSDP, DeepSpeed ZeRO) is supported"
    if trainer.accelerator.dataloader_config.dispatch_batches:
        yield "accelerator_config.dispatch_batches", "it joins padded batches, and there are none"
