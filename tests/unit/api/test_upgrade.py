import copy
import json

import pytest
from pydantic import ValidationError

from swishpress import Report
from swishpress.api.upgrade import upgrade_report
from swishpress.jobs.forward_compatibility import parse_forward_compatible
from swishpress.jobs.job import Job
from tests.helpers.released_jobs import RELEASES, load_released_job


def upgrade_job_report(job):
    return Report.model_validate(upgrade_report(job["report"], job))


@pytest.mark.parametrize("status", ["succeeded", "failed"])
@pytest.mark.parametrize("release", RELEASES)
def test_upgrade_report_of_each_release_fills_missing_fields(release, status):
    job = load_released_job(release, status)
    stored_job = copy.deepcopy(job)
    upgraded = upgrade_report(job["report"], job)
    assert job == stored_job
    assert upgrade_report(upgraded, job) is upgraded

    report = Report.model_validate(upgraded)
    assert report.goal == job["options"]["goal"]
    assert report.options["tolerance"] == job["options"]["tolerance"]
    assert "seed" not in report.options
    assert report.batch_size == 1
    assert report.created_at is not None
    assert all(check.option for check in report.checks)
    assert {candidate.precision for candidate in report.candidates} == {"original"}
    assert report.chosen.passes == (status == "succeeded")
    assert bool(report.remedies) == bool(report.failure_cause) == (status == "failed")


@pytest.mark.parametrize("status", ["succeeded", "failed"])
@pytest.mark.parametrize("release", RELEASES)
def test_report_saved_without_its_job_renders(release, status):
    job = load_released_job(release, status)
    report = Report.model_validate_json(json.dumps(job["report"]))
    assert report.options["tolerance"] == job["options"]["tolerance"]
    assert ("Nothing was delivered" in report.html()) == (status == "failed")


@pytest.mark.parametrize("release", RELEASES)
def test_client_with_job_from_released_service_upgrades_report_from_job_options(release):
    job = load_released_job(release, "failed")
    report = parse_forward_compatible(Job, json.dumps(job).encode()).report
    assert report.options["rank_ratio"] == job["options"]["rank_ratio"]
    assert "raise or unset rank_ratio" in report.remedies


def test_upgrade_report_with_advice_splits_cause_and_remedies():
    report = upgrade_job_report(load_released_job("958c63e", "failed"))
    assert report.failure_cause.endswith("where its limit is 0.1%.")
    assert report.remedies == [
        "raise tolerance to 0.12",
        "raise or unset rank_ratio",
        "if the original was trained on these rows, which flatters it, send others as eval_dataset",
    ]


def test_upgrade_report_with_derivative_check_names_its_option():
    report = upgrade_job_report(load_released_job("6e3eb1a", "failed"))
    assert [check.option for check in report.checks] == ["tolerance", "tolerance", "derivative_tolerance"]


def test_upgrade_report_with_delivered_fallback_marks_it_as_chosen():
    job = load_released_job("6e3eb1a", "succeeded")
    candidates = job["report"]["candidates"]
    candidates[-1]["delivered"] = False
    candidates[0] |= {"role": "fallback", "delivered": True}
    report = upgrade_job_report(job)
    assert [candidate.role for candidate in report.candidates] == ["chosen"] + ["tried"] * 8


def test_upgrade_report_with_fixed_batch_model_uses_timed_batch_size():
    job = load_released_job("0.1.0", "succeeded")
    del job["report"]["compressed"]["latency"][0]
    assert upgrade_job_report(job).batch_size == 32


@pytest.mark.parametrize(("tolerance_confirmed", "expected"), [(0.1, True), (0.05, False)])
def test_report_of_closest_saved_without_its_job_infers_derived_tolerance(tolerance_confirmed, expected):
    fields = load_released_job("958c63e", "succeeded")["report"]
    fields |= {"goal": "closest", "tolerance_confirmed": tolerance_confirmed}
    assert Report(**fields).has_derived_tolerance == expected


def test_report_with_missing_field_raises_validation_error_that_names_it():
    fields = load_released_job("0.1.0", "succeeded")["report"]
    del fields["checks"]
    with pytest.raises(ValidationError, match=r"checks\n +Field required"):
        Report(**fields)
