"""Unmodified TRL trainers on tiny models."""

import datasets
import transformers
import trl
from peft import LoraConfig

from tests.oracle import tiny_model
from tests.words import questions, small_tokenizer

ROWS = [{**row, "prompt": "hello " * (n % 3) + row["prompt"]} for n, row in enumerate(questions(16))]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no no"} for row in ROWS]
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]


def language_model(seed=0, name="llama"):
    return tiny_model(name, seed=seed, vocab_size=320, eos_token_id=0, attention="sdpa")


def reward_model():
    transformers.set_seed(0)
    config = language_model().config
    config.num_labels, config.initializer_range = 1, 0.2
    return transformers.AutoModelForSequenceClassification.from_config(config)


def config(kind, folder, **changes):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2, "logging_steps": 1}
    settings |= {"learning_rate": 1e-3, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return kind(str(folder), **{**settings, **changes})


def trl_trainer(
    name, folder, lora=False, sft=trl.SFTTrainer, rows=None, options=None, architecture="llama", opening="", **changes
):
    def make(kind, settings, own_rows, model=None, own=None, **more):
        adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
        model = model or language_model(name=architecture)
        if name in ("grpo", "rloo") and not lora:  # they load their reference model by its name
            model.save_pretrained(folder / "reference")
            model.config.name_or_path = str(folder / "reference")
        return kind(
            model=model,
            args=config(settings, folder, **(own or {}) | changes),
            train_dataset=datasets.Dataset.from_list(
                rows or [{**row, "prompt": opening + row["prompt"]} for row in own_rows]
            ),
            processing_class=small_tokenizer(),
            peft_config=adapter,
            **more | (options or {}),
        )

    reference = None if lora else language_model(1)
    if name == "sft":
        return make(sft, trl.SFTConfig, ROWS)
    if name == "dpo":
        return make(trl.DPOTrainer, trl.DPOConfig, PAIRS, ref_model=reference)
    if name == "kto":
        labelled = [{**row, "label": n % 2 == 0} for n, row in enumerate(ROWS)]
        return make(trl.KTOTrainer, trl.KTOConfig, labelled, ref_model=reference)
    if name == "reward":
        return make(trl.RewardTrainer, trl.RewardConfig, PAIRS, reward_model())
    brief = {"max_completion_length": 5}
    if name == "grpo":
        judge = {"reward_funcs": reward_model(), "reward_processing_classes": small_tokenizer()}
        return make(trl.GRPOTrainer, trl.GRPOConfig, PROMPTS, own={**brief, "num_generations": 4}, **judge)
    if name == "rloo":
        judge = {"reward_funcs": reward_model(), "reward_processing_classes": small_tokenizer()}
        return make(trl.RLOOTrainer, trl.RLOOConfig, PROMPTS, own={**brief, "num_generations": 4}, **judge)
    return make(trl.DistillationTrainer, trl.DistillationConfig, PROMPTS, own=brief, teacher_model=language_model(1))
