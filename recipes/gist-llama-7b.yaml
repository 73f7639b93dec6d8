# The paper's settings: LLaMA-7B, all weights, 32 samples a step on eight GPUs. From the repository's root:
#   torchrun --nproc-per-node 8 -m snugpack train recipes/gist-llama-7b.yaml data.train=FOLDER
# With fewer GPUs, raise training.gradient_accumulation_steps to keep the step at 32.
task: gist
model:
  name: huggyllama/llama-7b
data:
  max_length: 1500
gist:
  reconstruct: 0.1
training:
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 2e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  bf16: true
  deepspeed: recipes/gist-deepspeed.json
  save_total_limit: 1
generate:
  max_new_tokens: 128
wandb:
  group: hd-gist
  run: llama-7b
