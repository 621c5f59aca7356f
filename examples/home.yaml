# The demo's training run. From the repository's root:
#   build/graft train --config examples/home.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/home-train.jsonl
output: demo-output
system: Reply with one smart home command.
epochs: 2
batch-size: 8
lr: 8e-4
