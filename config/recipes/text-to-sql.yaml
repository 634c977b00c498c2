# An agent that writes SQL: trained on its completions, then twice on its own queries, right against wrong.
# Fill in every YOUR-NAME, and put the databases in place.
seed: 42

datasets:
  sql:
    # prompt, completion and db_id, with train and test splits. A folder written by save_to_disk goes here as it is.
    source: hf://datasets/YOUR-NAME/text-to-sql
    # Or, from Spider's layout:
    #   source: {train: data/spider/train.jsonl, test: data/spider/dev.jsonl}
    #   builder: text2sql
    #   options: {databases: data/spider/database}
    split: {validation: 0.05, group_by: db_id}   # chooses among the rounds
  tries-1:
    generate: &tries
      model: sql
      prompts: sql
      samples: 8
      temperature: 1.0
      max_new_tokens: 256
      scores: [{name: sql_execution, options: {databases: data/spider/database}}]
      keep: pairs
  tries-2:
    generate: {<<: *tries, model: round-1}

models:
  sql:
    base: Qwen/Qwen2.5-Coder-1.5B-Instruct   # any Qwen or Llama 3
    # template: qwen                         # or llama3; without it, the tokenizer's own
    data: sql
    train:
      learning_rate: 2e-5
      num_train_epochs: 4
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 1
      gradient_accumulation_steps: 16
      max_length: 6144
      eval_strategy: epoch
      save_strategy: epoch
      save_total_limit: 1
    resources: {gpu: 1, mem_mb: 32000, runtime: 12h}
  round-1: &round
    parent: sql
    method: dpo
    data: tries-1
    train:
      learning_rate: 1e-6
      num_train_epochs: 1
      loss_type: [sigmoid, sft]   # the second keeps the right query likely
      per_device_train_batch_size: 1
      gradient_accumulation_steps: 16
      max_length: 6144
    resources: {gpu: 1, mem_mb: 32000, runtime: 6h}
  round-2: {<<: *round, parent: round-1, data: tries-2}

evals:
  execution:
    data: sql
    metrics: [loss, sql_execution]
    options: {databases: data/spider/database, seconds: 5, max_rows: 100000}   # DATABASES/ID/ID.sqlite

releases:
  sql:
    model: [sql, round-1, round-2]
    best: {eval: execution, metric: sql_execution}
    require: [{eval: execution, metric: sql_execution, max_regression: 0}]
    hub: {repo: YOUR-NAME/sql-agent}
    resources: {mem_mb: 32000}
