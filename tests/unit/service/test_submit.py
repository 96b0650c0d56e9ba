import pytest
from fastapi import UploadFile
from pydantic import BaseModel

from swishpress import Options, SwishpressError
from swishpress.jobs.backend import Backend
from swishpress.jobs.settings import Settings
from swishpress_service.form import CompressForm
from swishpress_service.submit import submit_job


def test_submit_job_retried_after_option_was_added_returns_stored_job(tmp_path, monkeypatch):
    backend = Backend(Settings(data_dir=tmp_path, broker_url=f"redis+socket://{tmp_path}/no-broker"))
    upload_path = tmp_path / "upload"
    upload_path.write_bytes(b"content")

    def submit_with_key(**options):
        with upload_path.open("rb") as model, upload_path.open("rb") as dataset:
            form = CompressForm(model=UploadFile(model, size=7), dataset=UploadFile(dataset, size=7), **options)
            return submit_job(backend, form, "", "key")["id"]

    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(Options, "model_dump", lambda self: BaseModel.model_dump(self, exclude={"seed"}))
        job_id = submit_with_key()
    assert submit_with_key() == job_id
    with pytest.raises(SwishpressError, match="other files or options"):
        submit_with_key(seed=1)
    backend.database.engine.dispose()
