# SmolLM2-135M, all weights. Add data.train=FOLDER, the --out of `snugpack gist convert`.
task: gist
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  max_length: 1500
gist:
  reconstruct: 0.1
packing:
  order: grouped
training:
  per_device_train_batch_size: 32
  num_train_epochs: 1
  learning_rate: 3e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_total_limit: 2
generate:
  max_new_tokens: 128
