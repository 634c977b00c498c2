# Helpful and concise, by QLoRA: GRPO with a reward model and a length reward, beside DPO on the same pairs.
# Fill in YOUR-NAME. It needs one 16 GB GPU.
seed: 42

datasets:
  pairs:
    source: hf://datasets/OpenAssistant/oasst1
    builder: oasst_pairs
    options: {limit: 1000}   # language: en keeps one language
    skip_bad_rows: true      # such as a reply that spells out a control token; they are counted

models:
  judge:
    base: microsoft/phi-2    # it has no chat template, so it gets the plain one
    method: reward
    data: pairs
    quantize: nf4
    lora: &lora {r: 16, lora_alpha: 32, lora_dropout: 0.05, bias: none, target_modules: all-linear}
    train:
      <<: &train
        learning_rate: 5e-6
        num_train_epochs: 1
        lr_scheduler_type: cosine
        warmup_steps: 0.1
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 4
        fp16: true
        save_steps: 10
        save_total_limit: 1
      learning_rate: 1e-4    # its score layer starts at random
    resources: &resources {gpu: 1, mem_mb: 32000, runtime: 8h}
  grpo:
    base: microsoft/phi-2
    method: grpo
    data: pairs
    quantize: nf4
    lora: *lora
    rewards:                 # word_count is on offer too, but it pays for rambling
      - {name: judge, weight: 1.0}
      - {name: length, weight: 0.5, options: {target: 128}}
    train: {<<: *train, num_generations: 2, max_completion_length: 256}
    resources: *resources
  dpo:
    base: microsoft/phi-2
    method: dpo
    data: pairs
    quantize: nf4
    lora: *lora
    train: *train
    resources: *resources

evals:
  pairs: {data: pairs, models: [judge, dpo], metrics: [preference_accuracy]}
  replies:
    data: pairs
    models: [grpo, dpo]
    metrics: [judge, length, word_count, stop_rate]
    options: {target: 128}
    lower_is_better: [word_count]
    max_new_tokens: 256

releases:
  assistant:
    model: [grpo, dpo]
    best: {eval: replies, metric: judge}
    require: [{eval: replies, metric: judge, max_regression: 0}]
    hub: {repo: YOUR-NAME/phi-2-assistant}
    resources: {mem_mb: 48000}
