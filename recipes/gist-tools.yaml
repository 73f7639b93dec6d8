# SmolLM2-135M, all weights, learning to choose among tools. Add data.train=FILE: conversations with tools,
# or what `snugpack gist convert --other_functions=4 --no_calls --meaningless_names=0.4 --dialogues_per_draw=3` wrote.
task: gist
model:
  name: HuggingFaceTB/SmolLM2-135M
gist:
  keep_names: true
  reconstruct: 0.2
packing:
  order: grouped
  budget: 4096
training:
  per_device_train_batch_size: 16
  num_train_epochs: 1
  learning_rate: 1.5e-4
  lr_scheduler_type: linear
  warmup_steps: 0.05
  per_device_eval_batch_size: 100
  save_steps: 50
  save_total_limit: 2
