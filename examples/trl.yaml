# A file for `trl sft --config`, which `graft train --config` takes too. From the repository's root:
#   graft train --config examples/trl.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/home-train.jsonl
output_dir: graft-output
use_peft: true
lora_r: 8
lora_target_modules: all-linear
learning_rate: 5.0e-4
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
logging_steps: 1
