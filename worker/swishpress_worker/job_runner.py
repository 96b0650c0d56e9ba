"""The code that runs in a job's process, which is the only process that parses uploads or runs torch."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from pydantic import BaseModel

from swishpress.api.errors import (
    Code,
    SwishpressError,
    create_miss_error,
    is_out_of_memory,
    is_out_of_space,
    translate_out_of_memory,
)
from swishpress.interrupts import exit_on_signal
from swishpress.jobs.job import STORAGE_FULL_FAILURE, Failure
from swishpress.jobs.json_logging import configure_json_logging
from swishpress.pipeline import run_job
from swishpress.progress import Progress
from swishpress.verification import run_verification
from swishpress_worker.messages import SUSPEND_SIGNAL, JobRequest, JobResult
from swishpress_worker.sandbox import apply_sandbox
from swishpress_worker.threads import limit_threads

_INTERNAL_FAILURE = Failure(
    code=Code.INTERNAL, detail="The job hit a bug in Swishpress. The worker's log has the traceback."
)


def handle_request(request: JobRequest, pipe: Connection) -> None:
    """Run the job in the sandbox. Send any number of `Progress` messages on `pipe`, and then one `JobResult`."""

    def send_message(message: BaseModel) -> None:
        pipe.send_bytes(message.model_dump_json().encode())

    # Ctrl-C and systemd signal the whole process group, and only the worker should react.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    configure_json_logging()
    apply_sandbox(request)
    finish_event = threading.Event()
    threading.Thread(target=_receive_worker_messages, args=(pipe, finish_event), daemon=True).start()
    try:
        with exit_on_signal(SUSPEND_SIGNAL), translate_out_of_memory():
            send_message(_run_pipeline(request, send_message, finish_event))
    except SwishpressError as error:
        send_message(JobResult(error=_build_failure(request, error)))
    except Exception as error:
        if is_out_of_space(error):
            send_message(JobResult(error=STORAGE_FULL_FAILURE))
        else:
            send_message(JobResult(error=_INTERNAL_FAILURE, traceback=traceback.format_exc()))


def _run_pipeline(
    request: JobRequest, on_progress: Callable[[Progress], None], finish_event: threading.Event
) -> JobResult:
    limit_threads(request.thread_count)
    if request.gpu_index is None:
        # Hide the machine's GPUs, which belong to other slots.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(request.gpu_index)
    if request.kind == "verify":
        report = run_verification(request.get_input_files(), request.options, on_progress)
        error = create_miss_error(report)
        return JobResult(error=_build_failure(request, error) if error else None, report=report)
    failure = None
    try:
        result = run_job(
            request.get_input_files(),
            request.options,
            on_progress,
            checkpoint=request.checkpoint_path,
            finish=finish_event,
        )
    except SwishpressError as error:
        if error.result is None:
            raise
        result = error.result
        failure = _build_failure(request, error)
    for candidate, file in zip(result.report.candidates, result.files, strict=True):
        file.save_to_path(request.get_candidate_path(candidate.index))
        # Moved to a fixed path, because the worker never opens a file name that this process chose.
        if candidate.side_file:
            saved_path = request.working_directory / candidate.side_file.name
            saved_path.replace(request.get_external_data_path(candidate.index))
    return JobResult(error=failure, report=result.report)


def _build_failure(request: JobRequest, error: SwishpressError) -> Failure:
    detail = error.detail.replace(f"{request.working_directory}/", "")
    if error.code == Code.LIMIT_EXCEEDED and request.memory_limit_bytes and is_out_of_memory(error):
        detail += f" Its limit was {request.memory_limit_bytes / 1e9:,.1f} GB; SWISHPRESS_JOB_MEMORY_BYTES sets it."
    return Failure(code=error.code, detail=detail)


def _receive_worker_messages(pipe: Connection, finish_event: threading.Event) -> None:
    """Set `finish_event` on any message, and exit the process when the pipe closes.

    This process's parent is the forkserver, so the kernel does not terminate it when the worker is killed.
    """
    with contextlib.suppress(EOFError, OSError):
        while pipe.recv_bytes():
            finish_event.set()
    os._exit(1)
