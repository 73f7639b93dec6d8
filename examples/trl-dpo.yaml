# For TRL's own command line: snugpack run trl dpo --config examples/trl-dpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M
datasets:
  - path: json
    data_files: examples/preferences.jsonl
output_dir: runs/trl-dpo
max_steps: 2
bf16: false
report_to: none
