# visual-qa on a CPU, with drawn pictures of coloured shapes.
seed: 42

datasets:
  questions:
    source: data/shapes/questions.csv
    columns: {prompt: question, completion: answer, images: image}
    split: {test: 0.3, group_by: image}

models:
  reader:
    base: HuggingFaceTB/SmolVLM-256M-Instruct
    data: questions
    images: {max_tokens: 64}
    lora: {r: 16, lora_alpha: 32}
    train:
      learning_rate: 5e-4
      num_train_epochs: 2
      warmup_steps: 0.1
      per_device_train_batch_size: 12

evals:
  answers:
    data: questions
    metrics: [exact_match]
    max_new_tokens: 8
    by: [kind]

releases:
  reader:
    model: reader
    require:
      - {eval: answers, metric: exact_match, min: 0.8}
