# oasst-qlora on a CPU, with templated sums in OpenAssistant's layout.
seed: 42

datasets:
  pairs:
    source: data/rankings/messages.jsonl
    builder: oasst_pairs
    options: {limit: 1000}
    split: {test: 0.2}

models:
  judge:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    method: reward
    data: pairs
    quantize: nf4
    lora: &lora {r: 16, lora_alpha: 32, lora_dropout: 0.05, bias: none}
    train: &train {learning_rate: 1e-3, max_steps: 10, per_device_train_batch_size: 2, gradient_accumulation_steps: 4}
  grpo:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    method: grpo
    data: pairs
    quantize: nf4
    lora: *lora
    rewards:
      - {name: judge, weight: 1.0}
      - {name: length, weight: 0.5, options: {target: 10}}
    train: {<<: *train, learning_rate: 5e-4, max_steps: 5, num_generations: 2, max_completion_length: 16}
  dpo:
    base: HuggingFaceTB/SmolLM2-135M-Instruct
    method: dpo
    data: pairs
    quantize: nf4
    lora: *lora
    train: {<<: *train, max_steps: 6, loss_type: [sigmoid, sft]}

evals:
  pairs: {data: pairs, models: [judge, dpo], metrics: [preference_accuracy]}
  replies:
    data: pairs
    models: [grpo, dpo]
    metrics: [judge, length, word_count, stop_rate]
    options: {target: 10}
    lower_is_better: [word_count]
    max_new_tokens: 16

releases:
  assistant:
    model: [grpo, dpo]
    best: {eval: replies, metric: judge}
    require: [{eval: replies, metric: judge, max_regression: 0}]
