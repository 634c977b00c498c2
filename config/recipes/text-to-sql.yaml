# An agent that writes SQL, trained on its completions only. Fill in every YOUR-NAME, and put the databases in place.
seed: 42

datasets:
  sql:
    # prompt, completion and db_id, with train and test splits. A folder written by save_to_disk goes here as it is.
    source: hf://datasets/YOUR-NAME/text-to-sql
    # Or, from Spider's layout:
    #   source: {train: data/spider/train.jsonl, test: data/spider/dev.jsonl}
    #   builder: text2sql
    #   options: {databases: data/spider/database}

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

evals:
  execution:
    data: sql
    metrics: [loss, sql_execution]
    options: {databases: data/spider/database, seconds: 5, max_rows: 100000}   # DATABASES/ID/ID.sqlite

releases:
  sql:
    model: sql
    require: [{eval: execution, metric: sql_execution, max_regression: 0}]
    hub: {repo: YOUR-NAME/sql-agent}
    resources: {mem_mb: 32000}
