"""Tiny models that take pictures, with their processors' files; and the stock model on one chat at a time."""

import json
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

from tests.oracle import take_gradient
from tests.words import small_tokenizer

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_SIZES, "vocab_size": 352, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "eos_token_id": 0}
_TEXT["bos_token_id"] = 1
_VISION = {**_SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {**_SIZES, "depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 16}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}}
_QWEN_PIXELS = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 160}}
_SQUARE = {"size": {"height": 8, "width": 8}}
_CROPPED = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
_CLIP = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_TILES = {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
_OTHERS = ["[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]


def _qwen(processor, text=(), **vision):
    return {
        "text": {**_QWEN_ROPE, **dict(text)},
        "vision": {**_QWEN_VISION, **vision},
        "pixels": ("Qwen2VL", _QWEN_PIXELS),
        "processor": (processor, {}),
        "placeholder": "<boi><image><eoi>",
    }


FAMILIES = {
    "llava": {"model": {"vision_feature_layer": -1}, "pixels": ("CLIP", _CROPPED), "processor": ("Llava", _CLIP)},
    "llava_next": {
        "model": {"vision_feature_layer": -1, **_TILES},
        "pixels": ("LlavaNext", _CROPPED | _TILES),
        "processor": ("LlavaNext", _CLIP),
    },
    "qwen2_vl": _qwen("Qwen2VL", embed_dim=16),
    "qwen3_vl": _qwen("Qwen3VL", depth=2, deepstack_visual_indexes=[0, 1], num_position_embeddings=16),
    "qwen3_5": _qwen(
        "Qwen3VL",
        {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, **_LINEAR},
        num_position_embeddings=16,
    ),
    "gemma3": {
        "text": _WINDOWS,
        "model": {"mm_tokens_per_image": 4},
        "pixels": ("Gemma3", _SQUARE),
        "processor": ("Gemma3", {"image_seq_length": 4}),
        "placeholder": "<boi>",
    },
    "idefics3": {
        "model": {"scale_factor": 1},
        "pixels": ("Idefics3", {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}),
        "processor": ("Idefics3", {"image_seq_len": 4}),
    },
    "mistral3": {
        "vision": {**_VISION, "image_size": 16, "patch_size": 2, "head_dim": 8},
        "pixels": ("Pixtral", {"size": {"longest_edge": 12}, "patch_size": 2}),
        "processor": ("Pixtral", {"patch_size": 2, "spatial_merge_size": 2, "image_token": "<image>"}),
    },
}


def save_family(folder, name, family=None):
    """Weights are far larger than at initialisation, so that a wrong picture, mask or position shows."""
    family = family or FAMILIES[name]
    part = (
        "{% if part.type == 'image' %}" + family.get("placeholder", "<image>") + "{% else %}{{ part.text }}{% endif %}"
    )
    tokenizer = small_tokenizer(
        "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
        + part
        + "{% endfor %}"
        "<|stop|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [*_TOKENS.values(), *_OTHERS]})
    tokenizer.save_pretrained(folder)
    _update(folder / "tokenizer_config.json", _TOKENS)
    (pixels, pixel_settings), (processor, settings) = family["pixels"], family["processor"]
    _update(folder / "preprocessor_config.json", {"image_processor_type": f"{pixels}ImageProcessor", **pixel_settings})
    _update(folder / "processor_config.json", {"processor_class": f"{processor}Processor", **settings})
    text, vision = _TEXT | family.get("text", {}), dict(family.get("vision", _VISION))
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision, **family.get("model", {}))
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    return folder


def _update(path, fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def load_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).train()


@cache
def load_processor(folder):
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):  # a video processor would need torchvision
        return AutoProcessor.from_pretrained(folder, video_processor="none")


def picture(number):
    """0 and 1 have the same size, and so the same tokens. 2 and 3 have others."""
    height, width = [(12, 12), (12, 12), (8, 20), (20, 10)][number]
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(*turns):
    """A turn is a text, or a list of texts and numbers of pictures."""
    return [
        {"role": ("user", "assistant")[n % 2], "content": list(map(_part, [turn] if isinstance(turn, str) else turn))}
        for n, turn in enumerate(turns)
    ]


def _part(value):
    return {"type": "text", "text": value} if isinstance(value, str) else {"type": "image", "image": f"{value}.png"}


CHATS = [
    chat([0, "what is"], "yes"),
    chat([1, "what is"], "yes no"),  # equal text, another picture
    chat([0, "what number"], "no"),
    chat("what is", "hello"),
    chat(["question ", 0], "no no"),  # the picture again, after another start
    chat([2, "what is"], "yes"),
    chat([0, " to ", 3], "hello"),
    chat([0, " to ", 2], "hello"),
    chat([0, "what is"], "yes", [1, "what is"], "no"),
]


def pictures_of(messages):
    return [picture(int(part["image"][0])) for m in messages for part in m["content"] if part["type"] == "image"]


def process(processor, chats, prompt=False, **options):
    """One padded batch, as the stock processor makes it."""
    text = [processor.tokenizer.apply_chat_template(c, tokenize=False, add_generation_prompt=prompt) for c in chats]
    images = [pictures_of(messages) for messages in chats]
    images = images if any(images) else None
    return processor(text=text, images=images, add_special_tokens=False, padding=True, return_tensors="pt", **options)


def stock_row(processor, messages):
    """A batch of one, whose labels are the answers with their end tokens."""
    row = dict(process(processor, [messages]))
    row["labels"] = torch.full_like(row["input_ids"], -100)
    for turn in range(1, len(messages), 2):
        start = process(processor, [messages[:turn]], prompt=True)["input_ids"].shape[1]
        end = process(processor, [messages[: turn + 1]])["input_ids"].shape[1] - 1
        row["labels"][0, start:end] = row["input_ids"][0, start:end]
    return row


def stock_step(model, rows):
    """The loss and the gradient, the tower's included."""
    losses = []
    for row in rows:
        logits = model(**{name: row[name] for name in row.keys() - {"labels"}}, use_cache=False).logits[0, :-1]
        labels = row["labels"][0, 1:]
        losses.append(functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), take_gradient(model)


def as_row(batch):
    """A data set's row: its tokens have no dimension for the batch."""
    by_token = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")
    return {name: values[0] if name in by_token else values for name, values in batch.items()}
