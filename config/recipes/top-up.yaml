# Version 4 is version 3 trained a little more on a supplement, and is released only if it has not forgotten.
# Fill in every YOUR-NAME.
seed: 42

datasets:
  supplement:
    source: hf://datasets/YOUR-NAME/training-data/supplement.jsonl   # or a local file
  earlier:
    source: hf://datasets/YOUR-NAME/training-data/earlier.jsonl
    # If version 3 trained on all of these rows, give rows that it has not seen: source: {train: ..., test: ...}

models:
  v4:
    base: YOUR-NAME/model-v3   # or, for a model of this config, parent: v3
    data: supplement
    replay: {earlier: 0.25}    # optional: a quarter of each epoch is earlier data
    train:
      learning_rate: 5e-6
      num_train_epochs: 3
      lr_scheduler_type: cosine
      warmup_steps: 0.1
      weight_decay: 0.01
      per_device_train_batch_size: 1
      gradient_accumulation_steps: 16
      max_length: 1024
      save_strategy: epoch
      save_total_limit: 1
    resources: {gpu: 1, mem_mb: 32000, runtime: 2h}

evals:
  supplement: {data: supplement, metrics: [loss]}
  earlier: {data: earlier, metrics: [loss], limit: 1000}

releases:
  v4:
    model: v4
    require:
      - {eval: supplement, metric: loss, max_regression: 0}
      - {eval: earlier, metric: loss, max_regression: 0.05}
    hub: {repo: YOUR-NAME/model-v4, message: "Version 4: version 3 and the supplement"}
    resources: {mem_mb: 32000}
