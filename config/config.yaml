# The demo: a 135M model learns SQL for one small database. docs/config.md lists every key.
seed: 42

datasets:
  shop:
    source: data/shop/questions.jsonl
    builder: text2sql
    options: {databases: data/shop/database}
    # Every wording of one question stays on one side, so no test query is ever trained on.
    split: {test: 0.2, group_by: meaning}

models:
  sql:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: shop
    train: {learning_rate: 2e-4, max_steps: 20, warmup_steps: 0, per_device_train_batch_size: 16}
    resources: {gpu: 1, runtime: 30}

evals:
  execution: {data: shop, models: [sql], metrics: [loss, exact_match, sql_execution]}

releases:
  sql:
    model: sql
    require: [{eval: execution, metric: sql_execution, min: 0.4, max_regression: 0}]
