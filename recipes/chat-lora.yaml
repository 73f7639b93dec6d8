# A LoRA on a chat model. Run it from the repository's root. On a small card, add model.quantize=4bit.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
data:
  train: examples/chats.jsonl
  eval_share: 0.1
training:
  output_dir: runs/chat-lora
