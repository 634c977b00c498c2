# release_NAME: merge, export and check.
for stage in driver.of("releases"):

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
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"


# report: results/report.html.
for stage in driver.of("report"):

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
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"
