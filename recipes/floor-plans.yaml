# All weights of a small model learn to answer a request with a floor plan as JSON. Run it from the repository's root.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: examples/floor-plans.jsonl
  eval_share: 0.05
training:
  output_dir: runs/floor-plans
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 3e-4
  warmup_steps: 2
generate:
  max_new_tokens: 600
  rows: 1
