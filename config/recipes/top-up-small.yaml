# top-up on a CPU, with templated tickets. Take out `replay`, and v4 forgets how to route them and is withheld.
seed: 42

datasets:
  earlier: {source: data/tickets/routing.jsonl, split: {test: 0.25}}
  supplement: {source: data/tickets/supplement.jsonl, split: {test: 0.25}}

models:
  v3:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: earlier
    train: {learning_rate: 2e-4, num_train_epochs: 2, warmup_steps: 0, per_device_train_batch_size: 16}
  v4:
    parent: v3
    data: supplement
    replay: {earlier: 0.25}
    train:
      learning_rate: 2e-4
      num_train_epochs: 3
      lr_scheduler_type: cosine
      warmup_steps: 0.1
      weight_decay: 0.01
      per_device_train_batch_size: 1
      gradient_accumulation_steps: 16
      max_length: 1024

evals:
  supplement: {data: supplement, models: [v4], metrics: [loss, exact_match], max_new_tokens: 8}
  earlier: {data: earlier, metrics: [loss, exact_match], max_new_tokens: 8}

releases:
  v4:
    model: v4
    require:
      - {eval: supplement, metric: exact_match, min: 0.7}
      - {eval: earlier, metric: exact_match, max_regression: 0.1}
