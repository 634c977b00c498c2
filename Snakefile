"""Raw data -> splits -> tokens -> models -> evaluations -> releases -> report and Hub.

Each stage of config/config.yaml is a rule of its own. A rule's output is a marker that stands for its folder under
results/; docs/architecture.md says why, and docs/own-rules.md how to add rules of your own.
"""

from snaketune.workflow.driver import Driver

driver = Driver.of_workflow(workflow)


rule all:
    default_target: True
    localrule: True
    input:
        driver.target(),


# datasets, models, evals and releases
for target in driver.targets:

    rule:
        name:
            target
        localrule: True
        input:
            driver.target(target),


include: "rules/stages.smk"
include: "rules/results.smk"
