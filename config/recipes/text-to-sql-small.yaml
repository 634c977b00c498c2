# text-to-sql on a CPU, with templated questions about one small database.
seed: 42

datasets:
  sql:
    source: data/shop-prompts   # written by save_to_disk
    split: {validation: 0.15}
  tries:
    generate:
      model: sql
      prompts: sql
      limit: 32
      samples: 6
      temperature: 1.3
      max_new_tokens: 48
      scores: [{name: sql_execution, options: {databases: data/shop/database}}]
      keep: pairs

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
  round-1:
    parent: sql
    method: dpo
    data: tries
    train: {learning_rate: 1e-5, num_train_epochs: 1, loss_type: [sigmoid, sft], per_device_train_batch_size: 8}

evals:
  execution:
    data: sql
    metrics: [loss, sql_execution, stop_rate]
    options: {databases: data/shop/database}

releases:
  sql:
    model: [sql, round-1]
    best: {eval: execution, metric: sql_execution}
    require: [{eval: execution, metric: sql_execution, min: 0.4}]
