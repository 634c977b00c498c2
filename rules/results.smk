# Behind result("models/sql"): once a stage is current, the rules that wait for it get its real folder as their input.
checkpoint snaketune_result:
    input:
        lambda wildcards: driver.done(driver.known(wildcards.stage)),
    output:
        touch(".snaketune/done/{stage}.ready"),
    localrule: True


driver.checkpoint = checkpoints.snaketune_result
