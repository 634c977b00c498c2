# release_NAME: if its gates pass, merge, export and check.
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
        priority: 1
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
        priority: 1
        params:
            stage=stage.id,
        message:
            driver.reason(stage)
        shell:
            "exec {driver.run_stage} {params.stage}"


# push_NAME: beside the driver, which has the network, and last, so that a Hub that is down holds up nothing else.
for stage in driver.of("pushes"):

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
