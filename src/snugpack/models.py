"""Load the model and tokenizer that a recipe names."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainingArguments

from snugpack.attach.trial import never_repack
from snugpack.errors import SnugpackError, nearest
from snugpack.settings.model import Lora, Model

_ADAPTER = "adapter_config.json"


def load_config(settings: Model, **changes: Any) -> Any:
    """The configuration, with ``model.config.*`` and ``changes`` applied. For an adapter it is the base model's."""
    with _explained(settings):
        config = AutoConfig.from_pretrained(_base_name(settings), **_hub_options(settings), **changes)
    for name in settings.config:
        if not hasattr(config, name):
            hint = nearest(name, config.to_dict())
            raise SnugpackError(f"model.config.{name} is not a field of {type(config).__name__}.{hint}")
    if not settings.config:
        return config
    fields = config.to_dict()
    if "num_hidden_layers" in settings.config and fields.get("layer_types"):
        fields["layer_types"] = fields["layer_types"][: settings.config["num_hidden_layers"]]
    if settings.config.keys() & {"hidden_size", "num_attention_heads"}:
        fields.pop("head_dim", None)  # it is derived anew, unless given
    with _explained(settings):
        return type(config).from_dict({**fields, **settings.config})


def load_tokenizer(settings: Model) -> Any:
    with _explained(settings):
        own = Path(_name(settings), "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(
            _name(settings) if own else _base_name(settings), **_hub_options(settings)
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SnugpackError(f"model.name={settings.name} has no tokenizer files. Save a tokenizer into that folder.")
    return tokenizer


def has_tokenizer(settings: Model) -> bool:
    """False only for a local folder without one, which is enough for data that is already tokenised."""
    folder = Path(_name(settings))
    files = ("tokenizer_config.json", "tokenizer.json", _ADAPTER)
    return not folder.is_dir() or any((folder / name).exists() for name in files)


def length_limit(config: Any, tokenizer: Any = None) -> int | None:
    """The most tokens that the model takes, if it says."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is None and tokenizer is not None and tokenizer.model_max_length < 1 << 30:
        return tokenizer.model_max_length
    return limit


def load_for_training(
    settings: Model,
    args: TrainingArguments,
    *,
    adapt: Callable[[Any], dict[str, Any]] = lambda base: {},
    **loading: Any,
) -> Any:
    """The model with its adapter, if any. ``adapt`` may change the base first, and returns options for the LoRA."""
    base = load_base(settings, args, **loading)
    options = adapt(base)
    _keep_unnamed_base(base, settings, args)
    return add_lora(base, settings.lora, **options)


def load_for_inference(settings: Model, device: str | torch.device | None = None) -> Any:
    """The device is the GPU, if there is one. A quantised model has already been placed."""
    model = load_base(settings).eval()
    return model if settings.quantize else model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def load_base(
    settings: Model, args: TrainingArguments | None = None, *, auto: Any = AutoModelForCausalLM, **changes: Any
) -> Any:
    """The model to train under ``args``, or without them to run, with ``changes`` to its configuration.

    A saved adapter comes back on its base model, ready to go on.
    """
    config, adapter = load_config(settings, **changes), _is_adapter(settings)
    frozen = adapter or settings.lora.rank > 0
    if settings.quantize and (settings.init == "random" or (args is not None and not frozen)):
        raise SnugpackError("model.quantize=4bit trains a LoRA on pretrained weights. Set model.lora.rank, such as 16.")
    # Weights that train stay in float32, so that small updates are not rounded away.
    dtype = compute_dtype(args) if frozen or args is None else torch.float32
    with _explained(settings):
        if settings.init == "random":
            model = auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        else:
            options = {**_hub_options(settings), **_quantisation(settings, dtype)}
            model = auto.from_pretrained(
                _base_name(settings), config=config, dtype=dtype, use_safetensors=True, **options
            )
    if args is not None:
        never_repack(model)
    if not adapter:
        return model
    from peft import PeftModel

    if not Path(_name(settings), "adapter_model.safetensors").exists():
        raise SnugpackError(f"{settings.name} has no adapter_model.safetensors. Adapters are not read from pickles.")
    if (size := len(load_tokenizer(settings))) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(model, _name(settings), is_trainable=args is not None)


def _keep_unnamed_base(model: Any, settings: Model, args: TrainingArguments) -> None:
    """An adapter finds its base by name, and no name leads to random or reshaped weights unless they are saved."""
    if settings.lora.rank and not _is_adapter(settings) and (settings.init == "random" or settings.config):
        model.name_or_path = str(Path(args.output_dir, "base").absolute())
        model.save_pretrained(model.name_or_path, is_main_process=args.should_save)


def add_lora(model: Any, lora: Lora, **options: Any) -> Any:
    """``options`` go to PEFT's ``LoraConfig``. A model that already has an adapter keeps it."""
    if not lora.rank or hasattr(model, "peft_config"):
        return model
    from peft import LoraConfig, get_peft_model

    options.setdefault("task_type", "CAUSAL_LM" if model.can_generate() else None)
    alpha = 2 * lora.rank if lora.alpha is None else lora.alpha
    config = LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=lora.targets or "all-linear", **options)
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    for target in lora.targets or ():
        if target.rpartition(".")[2] not in names:
            raise SnugpackError(f"model.lora.targets: the model has no layer called {target}.{nearest(target, names)}")
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise SnugpackError(f"model.lora.targets: {str(error).splitlines()[0]}") from None


def merged_model(settings: Model, adapter: Path, *, auto: Any = AutoModelForCausalLM, **changes: Any) -> Any:
    """A saved adapter merged into full-precision weights on the CPU, whatever precision it was trained against."""
    saved = Model(
        name=str(adapter),
        cache_dir=settings.cache_dir,
        trust_remote_code=settings.trust_remote_code,
    )
    return load_base(saved, auto=auto, **changes).float().merge_and_unload()


def best_precision() -> dict[str, bool]:
    """The ``TrainingArguments`` for mixed precision on this machine's card, if it has one."""
    if not torch.cuda.is_available():
        return {}
    return {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}


def compute_dtype(args: TrainingArguments | None) -> torch.dtype:
    flags = best_precision() if args is None else {"bf16": args.bf16, "fp16": args.fp16}
    return torch.bfloat16 if flags.get("bf16") else torch.float16 if flags.get("fp16") else torch.float32


def _quantisation(settings: Model, dtype: torch.dtype) -> dict[str, Any]:
    if not settings.quantize:
        return {}
    if find_spec("bitsandbytes") is None:
        raise SnugpackError("model.quantize=4bit needs bitsandbytes. Install snugpack's qlora extra.")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    device = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"
    return {"quantization_config": config, "device_map": {"": device}}


def _name(settings: Model) -> str:
    if not settings.name:
        raise SnugpackError("Name a model, as in model.name=HuggingFaceTB/SmolLM2-135M.")
    return os.path.expanduser(settings.name)


def _is_adapter(settings: Model) -> bool:
    return Path(_name(settings), _ADAPTER).exists()


def _base_name(settings: Model) -> str:
    name = _name(settings)
    if _is_adapter(settings):
        return json.loads(Path(name, _ADAPTER).read_text())["base_model_name_or_path"]
    # An adapter records this name, and has to find its base from any folder.
    return os.path.abspath(name) if os.path.exists(name) else name


def _hub_options(settings: Model) -> dict[str, Any]:
    return {"cache_dir": settings.cache_dir, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def _explained(settings: Model) -> Iterator[None]:
    try:
        yield
    except SnugpackError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own. Set model.trust_remote_code=true if you trust it."
        raise SnugpackError(f"Cannot load model.name={settings.name}: {reason}") from None
