# prepare_DATASET, train_MODEL and so on. What sets them apart is in src/snaketune/kinds/.
for stage in driver.stages.values():

    rule:
        name:
            stage.rule
        input:
            driver.inputs(stage),
        output:
            touch(driver.done(stage)),
        log:
            str(stage.log),
        conda:
            driver.environment
        localrule: driver.is_local(stage)
        resources:
            **driver.resources(stage),
        priority: stage.kind.priority
        params:
            stage=stage.id,
            # Snakemake does not rerun a rule for a change in a function of its input.
            run=lambda wildcards, input: driver.run_stage,
        message:
            driver.reason(stage)
        shell:
            "exec {params.run} {params.stage}"
