# Calibrating the CoinFT force sensor with its authors' recipe. Put their three files in coinft/
# beside this file: examples/README.md says where to get them.
name: coinft
task: regression
data:
  train:      {file: coinft/train.h5, x: data, y: label}
  validation: {file: coinft/val.h5,   x: data, y: label}
  test:       {file: coinft/test.h5,  x: data, y: label}
model:
  - linear: 128
  - relu
  - linear: 64
  - relu
  - linear: 36
  - relu
  - linear: 24
  - relu
  - linear: 12
  - relu
  - linear: output
training: {optimizer: adam, lr: 1e-3, weight_decay: 1e-4, batch_size: 32, epochs: 30}
seeds: 16
