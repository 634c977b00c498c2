# fetch_REPO: pin and download a Hub input. It runs beside the driver, so compute nodes may be offline.
for stage in driver.of("fetch"):

    rule:
        name:
            stage.rule
        input:
            driver.inputs(stage),
        output:
            touch(driver.done(stage)),
        log:
            str(stage.log),
        localrule: True
        priority: 3
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"


# prepare_DATASET and tokenize_MODEL: CPU work, so that no GPU waits for it. It goes first, so that
# a fault in any dataset shows before anything trains.
for stage in driver.of("datasets") + driver.of("tokens"):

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
        priority: 3
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"
