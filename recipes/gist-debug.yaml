# A random two-layer LLaMA with SmolLM2's tokenizer: about a minute on a CPU.
# Without data.train it learns a small generated task.
task: gist
model:
  name: HuggingFaceTB/SmolLM2-135M
  init: random
  config:
    num_hidden_layers: 2
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    num_key_value_heads: 4
    initializer_range: 0.1
gist:
  toy: true
packing:
  order: grouped
training:
  per_device_train_batch_size: 8
  max_steps: 300
  learning_rate: 5e-3
  lr_scheduler_type: cosine
  warmup_steps: 10
  logging_steps: 10
generate:
  max_new_tokens: 128
