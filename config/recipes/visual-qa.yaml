# A model that answers questions about images, released only if it does so on images that it has not seen.
# Fill in the columns, the gate's bound and every YOUR-NAME.
seed: 42

datasets:
  questions:
    source: hf://datasets/YOUR-NAME/visual-questions   # Parquet with the images' bytes; or a local file with their paths
    columns: {prompt: question, completion: answer, images: image}
    split: {test: 0.15, group_by: image}   # all questions about an image stay on one side

models:
  reader:
    base: Qwen/Qwen3-VL-2B-Instruct
    data: questions
    images: {max_tokens: 256}    # raise it for small print; add `train: projector` for images unlike photos
    lora: {r: 16, lora_alpha: 32}
    train:
      learning_rate: 2e-4
      num_train_epochs: 3
      lr_scheduler_type: cosine
      warmup_steps: 0.05
      per_device_train_batch_size: 32
      max_length: 2048
    resources: {gpu: 1, mem_mb: 32000, runtime: 4h}

evals:
  answers:
    data: questions
    metrics: [exact_match]

releases:
  reader:
    model: reader
    require:
      - {eval: answers, metric: exact_match, min: 0.6}
    hub: YOUR-NAME/reader
