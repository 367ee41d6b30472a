# Small recurrent networks learn to remember: each must give the XOR of two of eight latches,
# whose bits were stored many steps earlier.
name: demo
task: regression
data:
  train: {latch: xor, sequences: 1024, length: 32}
  validation: {latch: xor, sequences: 128, length: 32}
  test: {latch: xor, sequences: 128, length: 32}
model:
  - gru: $size
  - linear: 16
  - tanh
  - linear: output
training: {optimizer: adam, lr: $lr, batch_size: 32, epochs: 20}
parameters:
  size: {values: [4, 12]}
  lr: {values: [3e-3, 2e-2]}
seeds: 4
