# Adapt DistilBERT to your own text: snugpack train recipes/encoder-mlm.yaml data.train=corpus.txt
task: mlm
model:
  name: distilbert/distilbert-base-uncased
data:
  eval_share: 0.05
  too_long: split
training:
  per_device_train_batch_size: 32
  learning_rate: 5.0e-5
  num_train_epochs: 3
