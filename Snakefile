"""Raw data -> splits -> tokens -> models -> evaluations -> releases -> report and Hub.

Each stage of config/config.yaml is a rule of its own. A rule's output is a marker that stands for its folder under
results/; docs/architecture.md says why.
"""

from snaketune.workflow.driver import Driver

driver = Driver(workflow)


localrules:
    all,
    datasets,
    models,
    evals,
    releases,


rule all:
    default_target: True
    input:
        driver.all_done("report", "releases", "pushes"),


rule datasets:
    input:
        driver.all_done("datasets"),


rule models:
    input:
        driver.all_done("models"),


rule evals:
    input:
        driver.all_done("evals", "cascades"),


rule releases:
    input:
        driver.all_done("releases", "pushes"),


include: "rules/data.smk"
include: "rules/models.smk"
include: "rules/results.smk"


onstart:
    driver.start()


onsuccess:
    driver.finish()


onerror:
    driver.finish()
