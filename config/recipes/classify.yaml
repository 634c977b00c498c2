# A model that sorts text into labels, released only if it is accurate, calibrated, and good on each channel.
# Fill in the columns, the gates' bounds and every YOUR-NAME.
seed: 42

datasets:
  intents:
    source: hf://datasets/YOUR-NAME/training-data/intents.csv   # or a local file
    columns: {prompt: text, completion: category}
    output: labels               # those of the rows; or {labels: [a, b, c]}, with `several: true` for any number of them
    split: {test: 0.15, validation: 0.1}   # the validation rows calibrate the probabilities

models:
  classifier:
    base: Qwen/Qwen2.5-0.5B-Instruct
    data: intents
    train:
      learning_rate: 5e-5
      num_train_epochs: 3
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 32
      max_length: 512
      eval_strategy: epoch
    resources: {gpu: 1, mem_mb: 16000, runtime: 1h}

evals:
  routing:
    data: intents
    metrics: [label_accuracy, macro_f1, calibration_error]
    by: [channel]                # any of your columns; without one, remove this and the last gate

releases:
  classifier:
    model: classifier
    require:
      - {eval: routing, metric: macro_f1, min: 0.85}
      - {eval: routing, metric: calibration_error, max: 0.05}
      - {eval: routing, metric: label_accuracy, min: 0.8, where: {channel: email}}
    hub: YOUR-NAME/classifier
