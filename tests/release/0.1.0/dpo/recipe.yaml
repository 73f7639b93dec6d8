task: dpo
model:
  name: base
  init: pretrained
  trust_remote_code: false
  lora:
    rank: 0
    merge: false
data:
  train: pairs.jsonl
  eval_share: 0.25
  streaming: false
  sample_by: line
  too_long: error
packing:
  mode: auto
  budget: 50
  order: trainer
training:
  use_cpu: true
  learning_rate: 0.01
  max_steps: 4
  per_device_train_batch_size: 3
  save_steps: 2.0
  output_dir: dpo
dpo:
  beta: 0.1
diffusion:
  vectors: 1
  init_text: object
  leftovers: mix
  background: white
  pictures:
    count: 4
    steps: 25
    guidance: 7.0
gist:
  reconstruct: 0.0
  toy: false
  eval_on_test: false
mlm:
  probability: 0.15
pack:
  algorithm: best
  pad: false
generate:
  max_new_tokens: 256
  temperature: 0.0
  rows: 5
