# hf-posenc train qwen3-8b-auto-128k-gpu --text BOOKS --out DIR eval.text=LONG_BOOKS
# Not run. By the estimate of --dry-run, it fits one GPU of 80 GB.
format_version: 2
model: Qwen/Qwen3-8B
method: auto
max_length: 128k
original_length: 32k
data:
  min_length: 4k
  recall: 1
  look_alikes: 100
batches:
  kind: pose
  length: 4k
weights:
  kind: lora
  rank: 16
  alpha: 32
distillation: 1
trainer:
  max_steps: 1000
  learning_rate: 2.0e-4
  warmup_steps: 20
  save_steps: 200
  gradient_checkpointing: true
  bf16: true
eval:
  tasks: perplexity,multi-key:distractors=29,reasoning
  lengths: 32k,64k,128k
