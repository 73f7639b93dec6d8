# Fine-tune DistilBERT on text and label columns: snugpack train recipes/encoder-classify.yaml data.train=labelled.csv
task: classify
model:
  name: distilbert/distilbert-base-uncased
data:
  eval_share: 0.1
training:
  per_device_train_batch_size: 32
  learning_rate: 3.0e-5
  num_train_epochs: 3
