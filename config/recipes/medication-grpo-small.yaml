# medication-grpo on a CPU, with the built-in tables. A training exercise, not medical advice.
seed: 42

datasets:
  demonstrations:
    environment: medication
    episodes: {train: 160, test: 0, seed: 10000}
  episodes:
    environment: medication
    episodes: {train: 256, test: 24, seed: 42}
    deduplicate: false

models:
  sft:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: demonstrations
    lora: {r: 16, lora_alpha: 32}
    train: {learning_rate: 2e-3, max_steps: 24, warmup_steps: 0, per_device_train_batch_size: 4}
  grpo:
    parent: sft
    method: grpo
    data: episodes
    rewards:
      - {name: environment.format_schema, weight: 0.20}
      - {name: environment.clinical_safety, weight: 0.45}
      - {name: environment.process_grounding, weight: 0.20}
      - {name: environment.anti_hack, weight: 0.15}
    reward_sum: {round: 3, min: 0.001, max: 0.999}
    train:
      learning_rate: 3e-4
      warmup_steps: 0
      max_steps: 24
      per_device_train_batch_size: 2
      gradient_accumulation_steps: 8
      num_generations: 4
      temperature: 0.7
      beta: 0.1
      max_prompt_length: 512
      max_completion_length: 44   # one action

evals:
  plans:
    data: episodes
    max_new_tokens: 96
    metrics: [environment.clinical_safety, environment.format_schema, environment.process_grounding, environment.anti_hack]

releases:
  medication:
    model: grpo
    # Safety from plans that are not padded. The SFT parent falls short of it.
    require: [{eval: plans, metric: environment.anti_hack, min: 0.2}]
