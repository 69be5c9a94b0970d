# hf-posenc train smollm-135m-auto-16k-cpu --text BOOKS --out DIR eval.text=OTHER_BOOKS
# docs/benchmarks.md has what it reaches, and how long it takes.
format_version: 2
model: HuggingFaceTB/SmolLM-135M
method: auto
max_length: 16k
data:
  recall: 1
  look_alikes: 20
batches:
  kind: pose
  length: 704
weights:
  kind: lora
  rank: 16
  alpha: 32
distillation: 1
trainer:
  max_steps: 160
  learning_rate: 1.5e-3
  warmup_steps: 6
  save_steps: 40
eval:
  tasks: perplexity,multi-key:distractors=19
  depths: [0.1, 0.5]
  trials: 2
