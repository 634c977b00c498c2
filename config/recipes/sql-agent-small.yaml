# sql-agent on a CPU, with templated questions about one small database. A 135M model calls no tool by itself, so it
# first learns from the environment's expert, and then is its own teacher.
seed: 42

datasets:
  questions:
    source: data/shop/questions.jsonl
    environment: sql_agent
    options: {databases: data/shop/database}
    split: {test: 0.15, group_by: meaning}
  successes:
    generate:
      model: warm
      prompts: questions
      limit: 16
      samples: 2
      max_turns: 6
      max_new_tokens: 96
      scores: [environment.correct]
      min_score: 1
      keep: best

models:
  warm:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    template: qwen
    data: questions
    train: {learning_rate: 3e-4, max_steps: 20, warmup_steps: 2, per_device_train_batch_size: 4}
  sft:
    parent: warm
    data: successes
    train: {learning_rate: 2e-5, num_train_epochs: 1, per_device_train_batch_size: 4}
  agent:
    parent: sft
    method: grpo
    data: questions
    max_turns: 6
    rewards: [{name: environment.correct, weight: 0.9}, {name: environment.runs, weight: 0.1}]
    train: {learning_rate: 1e-5, max_steps: 3, num_generations: 4, per_device_train_batch_size: 16, max_completion_length: 96}

evals:
  episodes:
    data: questions
    models: [warm, sft, agent]
    metrics: [environment.correct, environment.runs]
    limit: 16
    max_turns: 6
    max_new_tokens: 96

releases:
  agent:
    model: agent
    require: [{eval: episodes, metric: environment.correct, min: 0.2}]
