# train_MODEL: a GPU job with the model's own resources.
for stage in driver.of("models"):

    rule:
        name:
            stage.rule
        input:
            driver.inputs(stage),
        output:
            touch(driver.done(stage)),
        log:
            str(stage.log),
        resources:
            **driver.resources(stage),
        priority: 1
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"


# baseline_EVAL+START and evaluate_EVAL+MODEL: score the saved files, and the model that they started from.
# Baselines go before training, so that an eval that cannot work costs no training. cascade_EVAL: ask the verifier.
for stage in driver.of("baselines") + driver.of("evals") + driver.of("cascades"):

    rule:
        name:
            stage.rule
        input:
            driver.inputs(stage),
        output:
            touch(driver.done(stage)),
        log:
            str(stage.log),
        resources:
            **driver.resources(stage),
        priority: 2
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"
