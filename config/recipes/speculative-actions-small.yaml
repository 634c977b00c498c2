# speculative-actions on a CPU, with templated conversations. A longer-trained 135M model stands in for the large one.
seed: 42

datasets:
  actions:
    source: data/agent/conversations.jsonl
    builder: next_action
    split: {test: 0.25, group_by: task_id}
  verdicts:
    source: data/agent/conversations.jsonl
    builder: verifier
    options: {last_messages: 6, max_characters: 400}
    split: {test: 0.25, group_by: task_id}

models:
  proposer:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: actions
    train: &train {learning_rate: 2e-4, max_steps: 4, warmup_steps: 0, per_device_train_batch_size: 8}
  verifier:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: verdicts
    train: {<<: *train, max_steps: 28}
  large:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    data: actions
    train: {<<: *train, max_steps: 18}

evals:
  actions:
    data: actions
    metrics: [loss, label_accuracy]
    # The three are of one size here, so the costs are those of 1.7B, 4B and 8B parameters.
    cascade: {proposer: proposer, verifier: verifier, large: large, costs: {proposer: 1.7, verifier: 4, large: 8}}
  verdicts: {data: verdicts, models: [verifier], metrics: [loss, label_accuracy, false_accepts]}

releases:
  proposer: {model: proposer, require: [{eval: actions, metric: loss, max_regression: 0}]}
  verifier: {model: verifier, require: [{eval: verdicts, metric: loss, max_regression: 0}]}
  large: {model: large, require: [{eval: actions, metric: label_accuracy, max_regression: 0}]}
