# mlcrunch's preferences. Every key is here at its default, and any may be left out.
version: 1

gpu:
  # The share of one GPU that one pipeline books, so lower means more: 1 allows one pipeline,
  # 0.5 two, 0.33 three. It is a ceiling; `auto` sets none.
  utilization_factor: auto
  # true: run the fewest pipelines within 5% of the best measured throughput.
  # false: always run the ceiling.
  tune: true
  # How much of each card's memory pipelines may use: a share, or a size such as 4 GB.
  max_memory: 80%

cpu:
  # Cores to train on: a share, or a count. 0 turns CPU training off.
  max_cores: 100%
