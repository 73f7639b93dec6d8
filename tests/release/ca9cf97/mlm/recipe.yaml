task: mlm
model:
  name: encoder
  init: pretrained
  trust_remote_code: false
  lora:
    rank: 0
    merge: false
    use_rslora: false
    use_dora: false
data:
  train: labelled.jsonl
  eval_share: 0.25
  streaming: false
  encoding: utf-8
  sample_by: line
  too_long: error
  bad_rows: error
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
  output_dir: mlm
early_stopping:
  patience: 0
  threshold: 0.0
dpo:
  beta: 0.1
diffusion:
  vectors: 1
  init_text: object
  leftovers: mix
  background: white
  shuffle_caption: false
  keep_tokens: 0
  caption_dropout_rate: 0.0
  noise_offset: 0.0
  prior_loss_weight: 1.0
  pictures:
    count: 4
    steps: 25
    guidance: 7.0
gist:
  reconstruct: 0.0
  toy: false
  eval_on_test: false
  bad_tools: error
mlm:
  probability: 0.5
pack:
  algorithm: best
  pad: false
generate:
  max_new_tokens: 256
  temperature: 0.0
  rows: 5
  before_and_after: 3
  count: 1
  negative_prompt: ''
