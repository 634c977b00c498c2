# extract on a CPU, with templated orders of three fields.
seed: 42

datasets:
  orders:
    source: data/orders/orders.jsonl
    columns: {prompt: text, completion: order}
    output: {schema: data/orders/order.schema.json}
    split: {test: 0.2, validation: 0.1}

models:
  extractor:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: orders
    train:
      learning_rate: 2e-4
      num_train_epochs: 2
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 16

evals:
  fields:
    data: orders
    metrics: [json_match, field_f1]
    by: [channel]

releases:
  extractor:
    model: extractor
    require:
      - {eval: fields, metric: json_match, min: 0.8}
      - {eval: fields, metric: field_f1, min: 0.9}
      - {eval: fields, metric: json_match, min: 0.75, where: {channel: email}}
