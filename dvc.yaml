# snaketune rewrites the stages that call `snaketune run`, from config/config.yaml. Your own are kept.
stages:
  plan:
    cmd: snaketune run --dvc-plan
    always_changed: true
    outs:
    - .snaketune/fingerprints:
        cache: false
  datasets_shop:
    cmd: snaketune run datasets/shop
    deps:
    - .snaketune/fingerprints/datasets/shop.txt
    - data/shop/database
    - data/shop/questions.jsonl
    outs:
    - results/datasets/shop:
        persist: true
  tokens_sql:
    cmd: snaketune run tokens/sql
    deps:
    - .snaketune/fingerprints/tokens/sql.txt
    - results/datasets/shop
    outs:
    - results/tokens/sql:
        persist: true
  models_sql:
    cmd: snaketune run models/sql
    deps:
    - .snaketune/fingerprints/models/sql.txt
    - results/tokens/sql
    outs:
    - results/models/sql:
        persist: true
  baselines_execution_HuggingFaceTB--SmolLM2-135M-Instruct:
    cmd: snaketune run baselines/execution/HuggingFaceTB--SmolLM2-135M-Instruct
    deps:
    - .snaketune/fingerprints/baselines/execution/HuggingFaceTB--SmolLM2-135M-Instruct.txt
    - results/datasets/shop
    - data/shop/database
    outs:
    - results/baselines/execution/HuggingFaceTB--SmolLM2-135M-Instruct:
        persist: true
  evals_execution_sql:
    cmd: snaketune run evals/execution/sql
    deps:
    - .snaketune/fingerprints/evals/execution/sql.txt
    - results/datasets/shop
    - results/baselines/execution/HuggingFaceTB--SmolLM2-135M-Instruct
    - results/models/sql
    - data/shop/database
    outs:
    - results/evals/execution/sql:
        persist: true
  releases_sql:
    cmd: snaketune run releases/sql
    deps:
    - .snaketune/fingerprints/releases/sql.txt
    - results/models/sql
    - results/evals/execution/sql
    outs:
    - results/releases/sql:
        persist: true
  report:
    cmd: snaketune run report
    deps:
    - .snaketune/fingerprints/report.txt
    - results/datasets/shop
    - results/tokens/sql
    - results/models/sql
    - results/evals/execution/sql
    outs:
    - results/report.html:
        persist: true
  close:
    cmd: snaketune run --dvc-close
    always_changed: true
    deps:
    - results/releases/sql
    - results/report.html
metrics:
- results/evals/execution/sql/metrics.json
plots:
- training loss:
    x: step
    y:
      results/models/sql/loss.csv: loss
params:
- config/config.yaml
