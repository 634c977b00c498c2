# A small model guesses an agent's next action, a verifier checks it, and a large model answers only on a rejection.
# Fill in every YOUR-NAME. Each model needs one 80 GB GPU.
seed: 42

datasets:
  # `messages` rows, with train and test splits. From raw conversations: builder: next_action
  actions:
    source: hf://datasets/YOUR-NAME/next-actions
    split: {drop_leaks: true}   # no test prompt is trained on
  # Rows of context, proposal and label. The same builder takes raw conversations.
  verdicts:
    source: hf://datasets/YOUR-NAME/verdicts
    builder: verifier
    options: {last_messages: 6, max_characters: 400, accept: ACCEPT, reject: REJECT}
    split: {drop_leaks: true}

models:
  proposer:
    base: Qwen/Qwen3-1.7B
    data: actions
    train_on: last
    train: &train
      learning_rate: 2e-5
      num_train_epochs: 3
      per_device_train_batch_size: 4
      gradient_accumulation_steps: 4
      max_length: 2048
      activation_checkpointing: true
      save_strategy: epoch
      eval_strategy: epoch
    resources: {gpu: 1, mem_mb: 32000, runtime: 8h}
  verifier:
    base: Qwen/Qwen3-4B
    data: verdicts
    train: {<<: *train, num_train_epochs: 2, optim: adamw_8bit}
    resources: {gpu: 1, mem_mb: 64000, runtime: 12h}
  large:
    base: Qwen/Qwen3-8B
    data: actions
    train_on: last
    # fp32 weights with AdamW would take 130 GB. bf16 weights fit, and rounding at random keeps their small updates.
    stochastic_rounding: true
    train: {<<: *train, per_device_train_batch_size: 2, gradient_accumulation_steps: 8, optim: adamw_8bit}
    resources: {gpu: 1, mem_mb: 96000, runtime: 24h}

evals:
  actions:
    data: actions
    metrics: [loss, label_accuracy]   # exact_match, if actions carry their arguments
    cascade: {proposer: proposer, verifier: verifier, large: large}
  verdicts: {data: verdicts, models: [verifier], metrics: [loss, label_accuracy, false_accepts]}

releases:
  proposer:
    model: proposer
    require: [{eval: actions, metric: label_accuracy, max_regression: 0}]
    hub: {repo: YOUR-NAME/proposer}
    resources: {mem_mb: 32000}
  verifier:
    model: verifier
    require:
      - {eval: verdicts, metric: label_accuracy, min: 0.6}
      - {eval: verdicts, metric: false_accepts, max: 0.4}
    hub: {repo: YOUR-NAME/verifier}
    resources: {mem_mb: 48000}
  large:
    model: large
    require: [{eval: actions, metric: label_accuracy, max_regression: 0}]
    hub: {repo: YOUR-NAME/large-proposer}
    resources: {mem_mb: 80000}
