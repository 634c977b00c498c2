# classify on a CPU, with templated messages for four teams.
seed: 42

datasets:
  intents:
    source: data/inbox/messages.csv
    columns: {prompt: text, completion: team}
    output: labels
    split: {test: 0.2, validation: 0.15}

models:
  classifier:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: intents
    train:
      learning_rate: 2e-4
      num_train_epochs: 2
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 16

evals:
  routing:
    data: intents
    metrics: [label_accuracy, macro_f1, calibration_error]
    by: [channel]

releases:
  classifier:
    model: classifier
    require:
      - {eval: routing, metric: macro_f1, min: 0.85}
      - {eval: routing, metric: calibration_error, max: 0.1}
      - {eval: routing, metric: label_accuracy, min: 0.8, where: {channel: email}}
