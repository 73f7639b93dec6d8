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
  per_device_train_batch_size: 8
  num_train_epochs: 3
  learning_rate: 5e-4
