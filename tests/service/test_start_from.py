"""`start_from` names an earlier job of the same owner, whose model is copied when the new job is accepted."""

import pytest

from bench.service import run_service
from swishpress import Client, SwishpressError
from tests.helpers.services import assert_problem_response, start_running_job


def test_start_from_is_private_and_survives_deletion_of_earlier_job(tmp_path, regressor, classifier, slow_job_fields):
    files = {"model": regressor.model, "dataset": regressor.dataset}
    options = {"goal": "smallest", "tolerance": 0.5, "step_budget": 0}
    with (
        run_service(tmp_path, api_keys="ada:key-of-ada,bob:key-of-bob", concurrency=1) as service,
        Client(service.url, api_key="key-of-ada") as client,
    ):
        earlier = client.wait(client.submit(**files, **options))
        # This job occupies the worker, so the next one starts only after the deletion.
        running_id = start_running_job(service, slow_job_fields)
        for key, start_id, goal, expected_text in (
            ("key-of-bob", earlier.id, "smallest", "there is no job with this id"),
            ("key-of-ada", "../other", "smallest", "there is no job with this id"),
            ("key-of-ada", running_id, "smallest", "it has no model"),
            ("key-of-ada", earlier.id, "rank", "needs goal="),
        ):
            response = service.post_job({"Authorization": f"Bearer {key}"}, **files, goal=goal, start_from=start_id)
            assert_problem_response(response, 422, "invalid_request")
            assert expected_text in response.json()["detail"]

        request = files | options | {"idempotency_key": "weekly"}
        job = client.submit(**request, start_from=earlier)
        unrelated_job = client.submit(classifier.model, classifier.dataset, **options, start_from=earlier)
        client.delete(earlier)
        assert client.submit(**request, start_from=earlier.id).id == job.id
        client.cancel(running_id)
        copy = client.wait(job).uploads[-1]
        assert (copy.field, copy.name, copy.bytes) == ("start_from", earlier.id, earlier.report.compressed.bytes)
        with pytest.raises(SwishpressError, match=f"start_from: '{earlier.id}' is not a result for this architecture"):
            client.wait(unrelated_job)
