# GRPO against an environment in which the model makes a medicine list safer. A training exercise, not medical advice.
# Fill in YOUR-NAME, `pip install trackio`, then: snaketune submit --flavor a10g-large --timeout 4h
seed: 42

datasets:
  # For your own tables, give both: options: {tables: data/my-tables}
  demonstrations:
    environment: medication
    episodes: {train: 512, test: 0, seed: 10000}
  episodes:
    environment: medication
    episodes: {train: 256, test: 64, seed: 42}
    deduplicate: false

models:
  sft:
    base: Qwen/Qwen2.5-1.5B-Instruct
    data: demonstrations
    lora: {r: 16, lora_alpha: 32}
    train: {learning_rate: 2e-4, num_train_epochs: 2, per_device_train_batch_size: 16, report_to: trackio}
  grpo:
    parent: sft   # or, for an adapter on the Hub, base: YOUR-NAME/sft-adapter
    method: grpo
    data: episodes
    rewards:
      - {name: environment.format_schema, weight: 0.20, timeout: 30}
      - {name: environment.clinical_safety, weight: 0.45, timeout: 30}
      - {name: environment.process_grounding, weight: 0.20, timeout: 30}
      - {name: environment.anti_hack, weight: 0.15, timeout: 30}
    reward_sum: {round: 3, min: 0.001, max: 0.999}
    train:
      learning_rate: 1e-5
      num_train_epochs: 2
      per_device_train_batch_size: 2
      gradient_accumulation_steps: 8
      num_generations: 4
      temperature: 0.9
      beta: 0.1
      max_prompt_length: 512
      max_completion_length: 512
      save_steps: 50
      save_total_limit: 2
      report_to: trackio
    resources: {gpu: 1, mem_mb: 32000, runtime: 4h}

evals:
  plans:
    data: episodes
    max_new_tokens: 512
    metrics: [environment.clinical_safety, environment.format_schema, environment.process_grounding, environment.anti_hack]

releases:
  medication:
    model: grpo
    require:
      - {eval: plans, metric: environment.clinical_safety, max_regression: 0}
      - {eval: plans, metric: environment.anti_hack, max_regression: 0.05}
    hub: {repo: YOUR-NAME/medication-grpo}
    resources: {mem_mb: 32000}
