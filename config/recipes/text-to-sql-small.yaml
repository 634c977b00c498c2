# text-to-sql on a CPU, with templated questions about one small database.
seed: 42

datasets:
  sql:
    source: data/shop-prompts   # written by save_to_disk

models:
  sql:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    template: qwen
    data: sql
    train:
      learning_rate: 2e-4
      num_train_epochs: 2
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 1
      gradient_accumulation_steps: 16
      max_length: 6144
      eval_strategy: epoch
      save_strategy: epoch
      save_total_limit: 1

evals:
  execution:
    data: sql
    metrics: [loss, sql_execution, stop_rate]
    options: {databases: data/shop/database}

releases:
  sql:
    model: sql
    require: [{eval: execution, metric: sql_execution, min: 0.4}]
