# A model that turns text into JSON of one schema, released only if whole replies and single fields are right.
# Fill in the columns, the gates' bounds and every YOUR-NAME.
seed: 42

datasets:
  orders:
    source: hf://datasets/YOUR-NAME/training-data/orders.jsonl   # or a local file
    columns: {prompt: text, completion: order}   # a reply may be a JSON object, or its text
    output: json                 # a schema read off the training rows; or {schema: data/order.schema.json}
    split: {test: 0.1, validation: 0.05}

models:
  extractor:
    base: Qwen/Qwen2.5-1.5B-Instruct
    data: orders
    train:
      learning_rate: 2e-5
      num_train_epochs: 3
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 16
      max_length: 2048
      eval_strategy: epoch
    resources: {gpu: 1, mem_mb: 32000, runtime: 2h}

evals:
  fields:
    data: orders
    metrics: [json_match, field_f1]
    by: [channel]                # any of your columns; without one, remove this and the last gate

releases:
  extractor:
    model: extractor
    require:
      - {eval: fields, metric: json_match, min: 0.8}
      - {eval: fields, metric: field_f1, min: 0.9}
      - {eval: fields, metric: json_match, min: 0.75, where: {channel: email}}
    hub: YOUR-NAME/extractor
    resources: {mem_mb: 32000}
