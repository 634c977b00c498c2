# An agent that explores a database and then writes SQL: SFT on a larger model's successful episodes, then GRPO.
# Fill in every YOUR-NAME, and put the databases in place.
seed: 42

datasets:
  questions:
    source: hf://datasets/YOUR-NAME/sql-questions   # db_id, question and query, with train and test splits
    # Or, from Spider's layout:
    #   source: {train: data/spider/train.jsonl, test: data/spider/dev.jsonl}
    environment: sql_agent
    options: {databases: data/spider/database}
    split: {validation: 0.05, group_by: db_id}
  successes:
    generate:
      model: teacher
      prompts: questions
      samples: 4
      max_turns: 8
      max_new_tokens: 256
      scores: [environment.correct]
      min_score: 1
      keep: best

models:
  teacher:
    base: Qwen/Qwen2.5-7B-Instruct   # or an `endpoint`
    resources: {gpu: 1, mem_mb: 32000, runtime: 12h}
  sft:
    base: Qwen/Qwen2.5-1.5B-Instruct
    data: successes
    train: {learning_rate: 2e-5, num_train_epochs: 2, warmup_steps: 0.05, per_device_train_batch_size: 16, max_length: 4096}
    resources: &gpu {gpu: 1, mem_mb: 32000, runtime: 12h}
  agent:
    parent: sft
    method: grpo
    data: questions
    max_turns: 8
    rewards: [{name: environment.correct, weight: 0.9}, {name: environment.runs, weight: 0.1}]
    early_stopping: {metric: environment.correct, every: 50, limit: 256, max_new_tokens: 256}
    train:
      learning_rate: 2e-6
      max_steps: 500
      num_generations: 8
      per_device_train_batch_size: 64
      max_prompt_length: 4096
      max_completion_length: 256
    resources: *gpu

evals:
  episodes:
    data: questions
    metrics: [environment.correct, environment.runs]
    max_turns: 8
    max_new_tokens: 256

releases:
  agent:
    model: agent
    require: [{eval: episodes, metric: environment.correct, max_regression: 0}]
    hub: {repo: YOUR-NAME/sql-agent}
    resources: {mem_mb: 32000}
