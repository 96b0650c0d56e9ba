"""The home page, the HTML report and the API docs in Chromium. User-supplied names contain HTML, to test escaping."""

import gzip
import hashlib
import json
import os
import re
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from playwright.sync_api import expect

from bench.harness import count_multiplications
from swishpress import Options, Report
from swishpress.reporting.text import format_comparison, format_with_unit
from swishpress_service.form import CompressForm
from tests.helpers.browser import (
    API_KEY,
    CONTEXT_OPTIONS,
    DESKTOP_VIEWPORT,
    PHONE_VIEWPORT,
    capture_download,
    get_column_texts,
    open_report,
    send_button_click,
    submit_api_key,
)
from tests.helpers.screenshot_assertions import assert_visible, find_unreadable_text
from tests.helpers.services import assert_problem_response, start_running_job
from tests.helpers.workloads import save_npz

MARKUP = "<img src=x onerror=alert(1)>$\\x$"


@pytest.fixture(scope="module")
def monitored_page(browser, authenticated_service):
    """One page for all tests, and a list that records its script errors, alerts and requests to other hosts."""
    violations = []

    def record_external_request(request):
        if not request.url.startswith((authenticated_service.url, "file:", "blob:", "data:")):
            violations.append(request.url)

    def handle_dialog(dialog):
        if dialog.type != "confirm":
            violations.append(dialog.message)
        dialog.accept()

    page = browser.new_context(**CONTEXT_OPTIONS).new_page()
    page.on("request", record_external_request)
    page.on("pageerror", violations.append)
    page.on("dialog", handle_dialog)
    return page, violations


@pytest.fixture
def page(monitored_page):
    page, violations = monitored_page
    violations.clear()
    page.set_viewport_size(DESKTOP_VIEWPORT)
    yield page
    assert violations == []


@pytest.fixture
def home_page(page, authenticated_service):
    page.goto(authenticated_service.url)
    if page.locator("main:visible, #sign-in:visible").get_attribute("id") == "sign-in":
        submit_api_key(page)
    page.locator("main").wait_for()
    return page


@pytest.fixture(scope="module")
def job_inputs(regressor, tmp_path_factory):
    """A model and a CSV file that needs `target` for its label column and `ignore` for its id column."""
    directory = tmp_path_factory.mktemp("inputs")
    model_path = directory / f"{MARKUP}.onnx"
    dataset_path = directory / "data.csv"
    model = onnx.load(regressor.model)
    model.graph.initializer[2].name = MARKUP
    model.graph.node[3].input[1] = MARKUP
    onnx.save(model, model_path)
    frame = pd.DataFrame(regressor.x, columns=[MARKUP, *"bcdefgh"]).assign(**{"<b>price, net": regressor.y})
    frame.insert(0, "id", range(len(frame)))
    frame.to_csv(dataset_path, index=False)
    fields = {"model": model_path, "dataset": dataset_path, "target": "<b>price, net", "ignore": "id", "time_budget": 5}
    return SimpleNamespace(model=model_path, dataset=dataset_path, fields=fields)


@pytest.fixture(scope="module")
def search_job(authenticated_service, job_inputs):
    fields = job_inputs.fields | {"time_budget": 60, "metadata": json.dumps({"build": MARKUP})}
    return authenticated_service.run_job(**fields, goal="smallest", step_budget=300)


@pytest.fixture(scope="module")
def failed_job(authenticated_service, job_inputs):
    return authenticated_service.run_job(**job_inputs.fields, rank_ratio=0.01, step_budget=0)


def select_files(page, **files_by_field):
    for field, files in files_by_field.items():
        page.set_input_files(f"[name={field}]", files)


def locate_job_row(page, job_id):
    row = page.locator("#jobs > li", has_text=job_id)
    row.scroll_into_view_if_needed()
    return row


def submit_form(page):
    with page.expect_response("**/compress") as response:
        send_button_click(page, "Compress")
    return response.value.json()


def assert_default_job(service, job):
    service.http.post(f"/jobs/{job['id']}/cancel")
    assert Options(**job["options"]) == Options()
    assert [upload["field"] for upload in job["uploads"]] == ["model", "dataset"]


def test_sign_in_with_invalid_key_shows_error_until_corrected(home_page):
    send_button_click(home_page, "Sign out")
    assert_visible(home_page.locator("#sign-in"), "API key")
    expect(home_page.get_by_role("heading", name="Jobs")).to_be_hidden()
    submit_api_key(home_page, "key-of-\N{RIGHT SINGLE QUOTATION MARK}ada")
    assert_visible(home_page.locator("#sign-in .error-message"), "not accepted")
    home_page.reload()
    assert_visible(home_page.locator("#sign-in .error-message"), "not accepted")
    submit_api_key(home_page)
    assert_visible(home_page.get_by_role("button", name="Compress"))


def test_form_on_phone_recovers_from_errors_and_downloads_result(
    home_page, authenticated_service, job_inputs, tmp_path
):
    form_error = home_page.locator("footer .error-message")
    submit_status = home_page.locator("#submit-status")
    first_row = home_page.locator("#jobs > li").first
    dataset_path = shutil.copy(job_inputs.dataset, tmp_path)
    home_page.set_viewport_size(PHONE_VIEWPORT)
    send_button_click(home_page, "Compress")
    assert_visible(form_error, "Choose a model")

    select_files(home_page, model=job_inputs.model, dataset=dataset_path)
    home_page.get_by_label("ignore", exact=True).fill("id,")
    rejected_job = submit_form(home_page)
    assert_visible(first_row.locator(".detail"), "Name the label in target")
    assert_visible(first_row.locator(".name"), "<img src=x onerror=alert(1)>")
    assert first_row.locator(".name").bounding_box()["width"] > PHONE_VIEWPORT["width"] / 2
    send_button_click(first_row, "Set target")
    expect(home_page.get_by_label("target", exact=True)).to_be_focused()
    label_button = home_page.locator("[data-option=target]").get_by_text("<b>price, net")
    assert_visible(label_button)
    label_button.click()

    # Change the modification time, as saving the file in an editor would.
    os.utime(dataset_path, (0, 86_400))
    send_button_click(home_page, "Compress")
    assert_visible(form_error, "data.csv has changed or moved since you chose it. Choose it again.")

    select_files(home_page, dataset=dataset_path)
    home_page.get_by_label("time_budget").fill("5")
    job = submit_form(home_page)
    assert_visible(submit_status, "Submitted as job")
    send_button_click(home_page, "Compress")
    assert_visible(submit_status, f"Already submitted, as job {job['id'][:8]}")
    latest_jobs = authenticated_service.http.get("/jobs?limit=2").json()["items"]
    assert [item["id"] for item in latest_jobs] == [job["id"], rejected_job["id"]]
    expect(home_page.get_by_role("status").filter(has_text="succeeded")).to_contain_text("confirmed", timeout=30_000)
    assert_visible(locate_job_row(home_page, job["id"]).locator(".detail"), "within the tolerance")
    assert_visible(first_row.locator("dl"), re.compile(f"data.csv.*<b>price, net.*{job['id']}", re.DOTALL))
    assert (
        count_multiplications(capture_download(home_page, first_row.get_by_text("Download")).path().read_bytes())
        == 3504
    )
    assert home_page.locator("img").count() == 0

    first_row.get_by_role("button", name="Delete").press("Enter")
    expect(first_row).to_contain_text(rejected_job["id"])
    expect(first_row).to_be_focused()


def test_file_selection_with_several_files_lists_or_rejects_each(home_page, job_inputs, regressor, tmp_path):
    external_data_path = tmp_path / "model.onnx.data"
    external_data_path.write_bytes(b"weights")
    drop_zone = home_page.get_by_role("group", name="Model")
    select_files(home_page, model=[job_inputs.model, regressor.model])
    assert_visible(drop_zone.locator(".error-message"), re.compile(r"Choose one of <img.* and model\.onnx"))
    select_files(home_page, model=[external_data_path, regressor.model], model_data=job_inputs.dataset)
    assert drop_zone.locator(".name").all_inner_texts() == ["model.onnx", "model.onnx.data", "data.csv"]
    send_button_click(home_page, "Remove data.csv")
    assert_visible(drop_zone.locator("[data-files=model_data] li"), "external data, 7 bytes")
    expect(home_page.get_by_label("Add external data")).to_be_focused()


def test_column_picker_lists_columns_of_each_file_format(home_page, tmp_path):
    frame = pd.DataFrame({"größe": [1.5, 2, 3], 'a, "b"': [4, 5, 6], "y": ["cat", "dog", "cat"]})
    names = list(frame)
    cases = {
        "index.csv": (frame.to_csv().encode(), names),
        "excel.csv": (frame.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n").encode("cp1252"), names),
        "unicode.txt": (frame.to_csv(sep="\t", index=False).encode("utf-16"), names),
        "title.csv": (f"Sales,,\n\n{frame.to_csv(index=False)}".encode("utf-8-sig"), names),
        "data.csv.gz": (gzip.compress(frame.to_csv(index=False).encode()), names),
        "headerless.csv": (frame.to_csv(index=False, header=False).encode(), ["1", "2", "3"]),
        "data.jsonl": (
            frame.assign(z=[{"a": [1]}] * 3).to_json(orient="records", lines=True).encode(),
            [*names, "z.a"],
        ),
        "savetxt.txt": (b"# x y\n1 2\n3 4\n", ["x", "y"]),
        "data.parquet": (
            frame.assign(vector=[[1.0]] * 3, z=0).set_axis([3, 1, 7]).to_parquet(),
            [*names, "vector", "z"],
        ),
        "wide.parquet": (pd.DataFrame(np.eye(20)).add_prefix("x").to_parquet(), [f"x{i}" for i in range(20)]),
        "data.npz": (save_npz(tmp_path, x=np.eye(3), größe=np.ones(3)).read_bytes(), ["x", "größe"]),
        "corrupt.parquet": (b"PAR1" + bytes(range(256)), []),
    }
    for file_name, (content, expected_columns) in cases.items():
        select_files(home_page, dataset={"name": file_name, "mimeType": "", "buffer": content})
        expect(home_page.locator("[data-option=target] button"), file_name).to_have_text(expected_columns)
        home_page.get_by_label(f"Remove {file_name}").dispatch_event("click")
    select_files(home_page, dataset={"name": "x.npy", "mimeType": "", "buffer": b"\x93NUMPY\x01\0"})
    assert_visible(home_page.locator("#column-hint"), "type the label's name in target")


def test_form_in_verify_mode_sends_no_search_option_and_shows_report(home_page, regressor, tmp_path):
    candidate_path = shutil.copy(regressor.model, tmp_path / f"{MARKUP}.onnx")
    home_page.fill("[name=time_budget]", "-1")
    select_files(home_page, model=regressor.model, dataset=regressor.dataset, eval_dataset=regressor.dataset)
    home_page.check("[name=kind][value=verify]")
    expect(home_page.locator("#goal-choices")).to_be_hidden()
    send_button_click(home_page, "Verify")
    assert_visible(home_page.locator("footer .error-message"), "Choose a candidate first")
    select_files(home_page, candidate=candidate_path)
    with home_page.expect_response("**/verify") as response:
        send_button_click(home_page, "Verify")
    job = response.value.json()
    assert [upload["field"] for upload in job["uploads"]] == ["original", "candidate", "dataset"]

    row = locate_job_row(home_page, job["id"])
    expect(row).to_contain_text("confirmed on 3,000 test rows", timeout=60_000)
    expect(row.get_by_role("button")).to_have_text(["Report", "Delete"])
    send_button_click(row, "Report")
    report = home_page.frame_locator("iframe")
    expect(report.locator("h1")).to_have_text(f"Ship {candidate_path.name}")
    assert not {"Candidates", "Layers"} & set(report.locator("h2").all_inner_texts())


def test_form_has_every_option_and_focuses_invalid_field(home_page, authenticated_service, regressor, tmp_path):
    field_names = home_page.locator("#new-job [name]").evaluate_all("fields => fields.map(field => field.name)")
    assert set(field_names) == {*CompressForm.model_fields, "kind", "candidate", "candidate_data", "candidate_uri"}
    home_page.set_viewport_size(PHONE_VIEWPORT)
    dataset_path = save_npz(tmp_path, x=regressor.x, y=regressor.y, **{"a, b": regressor.y > 0.5})
    select_files(home_page, model=regressor.model, dataset=dataset_path)
    home_page.get_by_role("radio", name="closest").check()
    submit_form(home_page)
    max_bytes_input = home_page.get_by_label("max_bytes")
    assert_visible(home_page.locator("footer .error-message"), "goal=closest needs max_bytes")
    assert_visible(home_page.locator(".option", has=max_bytes_input))
    expect(max_bytes_input).to_be_focused()

    max_bytes_input.fill("15000")
    for section_title in ("Stricter checks", "Other options"):
        home_page.get_by_text(section_title).click()
    home_page.get_by_label("limits").fill('{"mae": 0.01}')
    home_page.get_by_label("segment", exact=True).focus()
    for key in ("Tab", "End", "Space"):
        home_page.keyboard.press(key)
    home_page.get_by_label("int8").select_option("false")
    home_page.get_by_label("step_budget").fill("0")
    job = submit_form(home_page)
    authenticated_service.http.post(f"/jobs/{job['id']}/cancel")
    expected = {"max_bytes": 15_000, "limits": {"mae": 0.01}, "segment": ["a, b"], "int8": False, "step_budget": 0}
    assert Options(**job["options"]) == Options(goal="closest", **expected)


def test_upload_shows_progress_and_clears_network_errors_after_outage(home_page, job_inputs):
    form_error = home_page.locator("footer .error-message")
    upload_row = home_page.locator("#uploads > li")
    select_files(home_page, model=job_inputs.model, dataset=job_inputs.dataset)
    devtools = home_page.context.new_cdp_session(home_page)
    devtools.send("Network.enable")

    def set_network_conditions(offline=False, upload_throughput=-1):
        conditions = {"offline": offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": upload_throughput}
        devtools.send("Network.emulateNetworkConditions", conditions)

    set_network_conditions(upload_throughput=5000)
    home_page.get_by_role("button", name="Compress").dblclick()
    assert_visible(upload_row.locator(".stage"), re.compile(r"kB of \d+ kB sent"))
    send_button_click(upload_row, "Cancel")
    assert_visible(form_error, "cancelled")

    set_network_conditions(offline=True)
    send_button_click(home_page, "Compress")
    assert_visible(form_error, "The service cannot be reached.")
    assert_visible(home_page.locator("#connection-error"), "keep trying")
    set_network_conditions()
    expect(home_page.get_by_text("cannot be reached")).to_have_count(0, timeout=30_000)
    devtools.detach()


def test_job_rows_show_progress_and_support_cancel_and_finish(home_page, authenticated_service, job_inputs):
    running_job_id = start_running_job(
        authenticated_service, job_inputs.fields | {"goal": "smallest", "time_budget": 300}
    )
    queued_job_id = authenticated_service.post_job(**job_inputs.fields).json()["id"]
    home_page.reload()
    queued_row = locate_job_row(home_page, queued_job_id)
    assert_visible(queued_row.locator(".stage"), "Next in the queue")
    queued_row.get_by_role("button", name="Cancel").press("Enter")
    assert_visible(queued_row.locator(".status"), "cancelled")
    expect(queued_row).to_be_focused()

    running_row = locate_job_row(home_page, running_job_id)
    assert_visible(running_row.locator(".stage"), re.compile(r"Best so far: [\d,]+ multiplications"))
    send_button_click(running_row, "Finish")
    assert_visible(running_row.get_by_role("button", name="Report"))
    assert authenticated_service.wait_for_job(running_job_id)["finish_requested"]


def test_report_dialog_reopens_and_saved_report_links_download(search_job, home_page, tmp_path):
    candidates = search_job["report"]["candidates"]
    saved_report_path = tmp_path / "saved.html"
    frame = home_page.frame_locator("iframe")

    def open_report_dialog():
        send_button_click(locate_job_row(home_page, search_job["id"]), "Report")
        assert_visible(frame.get_by_role("heading", level=1), re.compile("[Ss]hip"))

    open_report_dialog()
    send_button_click(home_page, "Close")
    open_report_dialog()
    dialog_download = capture_download(home_page, frame.get_by_role("link", name="candidate-0.onnx"))
    assert dialog_download.suggested_filename.endswith(".candidate-0.onnx")
    assert hashlib.sha256(dialog_download.path().read_bytes()).hexdigest() == candidates[0]["sha256"]
    capture_download(home_page, home_page.get_by_role("button", name="Save")).save_as(saved_report_path)
    frame.get_by_role("link").first.press("Escape")
    expect(locate_job_row(home_page, search_job["id"]).get_by_role("button", name="Report")).to_be_focused()

    with home_page.context.new_page() as report_page:
        report_page.goto(saved_report_path.as_uri())
        expected_header = re.compile(f"{search_job['id']}.*UTC.*smallest.*batch.*{re.escape(MARKUP)}", re.DOTALL)
        assert_visible(report_page.locator(".job-details"), expected_header)
        assert report_page.locator("img, script").count() == 0
        counts = [int(text.replace(",", "")) for text in get_column_texts(report_page, "multiplications")]
        assert counts[:-1] == sorted(candidate["multiplications"] for candidate in candidates)
        assert counts[-1] == search_job["report"]["original"]["multiplications"]
        report_page.get_by_role("link", name="candidate-0.onnx").click()
        with report_page.expect_download() as download:
            submit_api_key(report_page)
        assert download.value.suggested_filename == dialog_download.suggested_filename
        assert download.value.path().read_bytes() == dialog_download.path().read_bytes()


def test_report_of_failed_job_shows_remedies_and_no_gain(page, authenticated_service, failed_job, tmp_path):
    report = Report(**failed_job["report"])
    job_url = f"{authenticated_service.url}/jobs/{failed_job['id']}/"
    open_report(page, report, tmp_path, job_url)
    expect(page.get_by_role("link")).to_have_attribute("href", f"{job_url}candidates/0/model")
    assert_visible(page.get_by_role("heading", level=1), "Do not ship")
    assert_visible(page.locator("header"), re.compile("Nothing was delivered.*What to change.*rank_ratio", re.DOTALL))
    advice = page.locator("header p").last
    assert_visible(advice, re.compile(r"^What to change\. Raise or unset rank_ratio, .*raise tolerance to [\d.]+\.$"))
    options = page.locator(".job-details div", has_text="Other options")
    for assignment in ("rank_ratio=0.01", "step_budget=0", "target='<b>price, net'"):
        assert_visible(options, assignment)
    rmse_increase = report.compressed.quality["rmse"] / report.original.quality["rmse"] - 1
    assert f"{100 * rmse_increase:,.0f}%" in get_column_texts(page, "quality lost")
    gain = f"{report.original.multiplications / report.compressed.multiplications:.2f}x"
    assert gain not in page.locator("body").inner_text() + format_comparison(report)
    assert not {"Fine-tuning", "Quality against cost"} & set(page.locator("figcaption b").all_inner_texts())


def test_report_with_degraded_slice_shows_same_loss_in_both_tables(page, failed_job, tmp_path):
    report = Report(**failed_job["report"])
    open_report(page, report, tmp_path)
    check_row = page.get_by_role("row").filter(has_text="slices:rmse").first
    slice_row = page.locator("h2:text('Worst slices') ~ table tbody tr").first
    worst_slice = report.slices[0]
    expected_loss = format_with_unit(worst_slice.change, "rmse")
    expected_bound = format_with_unit(worst_slice.beyond_chance, "rmse")
    assert expected_loss != expected_bound
    for row in (check_row, slice_row):
        row.evaluate("row => row.scrollIntoView({block: 'center'})")
        assert_visible(row, worst_slice.where)
        assert_visible(row.locator('[data-column="quality lost"]'), expected_loss)
        assert_visible(row.locator('[data-column$="bound"]'), expected_bound)


def test_job_row_of_missed_job_offers_remedies_in_order(failed_job, home_page):
    buttons = locate_job_row(home_page, failed_job["id"]).locator(".option-buttons button")
    assert_visible(buttons.first, "Set rank_ratio")
    assert_visible(buttons.last, "Set tolerance")


def test_report_url_without_key_asks_for_it_and_opens_report(new_page, authenticated_service, failed_job):
    report_url = f"{authenticated_service.url}/jobs/{failed_job['id']}/report.html"
    new_page.goto(report_url)
    assert_visible(new_page.locator("#sign-in"), "API key")
    submit_api_key(new_page)
    assert_visible(new_page.frame_locator("iframe").get_by_role("heading", level=1), "Do not ship")

    new_page.goto(report_url.replace("report.html", "model"))
    assert_visible(new_page.locator("#linked-result .error-message"), "status is failed, and it has no model")


def test_report_url_of_job_without_report_shows_cause_to_browser_only(new_page, service, regressor):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset, target=MARKUP)
    path = f"/jobs/{job['id']}/report.html"
    assert new_page.goto(service.url + path).status == 409
    assert_visible(new_page.locator(".error-message"), job["error"]["detail"])
    assert "<img" in job["error"]["detail"]
    new_page.get_by_role("link", name="Show all jobs").click()
    assert_visible(new_page.get_by_role("button", name="Compress"))
    # The default of Java's HTTP client.
    headers = {"Accept": "text/html, image/gif, image/jpeg, */*; q=0.2"}
    assert_problem_response(service.http.get(path, headers=headers), 409, "conflict")


def test_job_list_with_hung_poll_times_out_and_recovers(new_page, authenticated_service):
    new_page.clock.install()
    new_page.goto(authenticated_service.url)
    submit_api_key(new_page)
    new_page.locator("main").wait_for()
    new_page.route("**/jobs?*", lambda route: None)
    with new_page.expect_request("**/jobs?*"):
        new_page.evaluate("dispatchEvent(new Event('hashchange'))")
    new_page.clock.fast_forward(10_000)
    connection_error = new_page.locator("#connection-error")
    assert_visible(connection_error, "did not respond for 10 seconds. This page will keep trying.")

    new_page.unroute_all(behavior="ignoreErrors")
    # The first step times out a poll that started before `unroute_all`, and the second starts the next one.
    new_page.clock.fast_forward(10_000)
    new_page.clock.fast_forward(1000)
    expect(connection_error).to_be_empty(timeout=30_000)


def test_reload_during_upload_asks_for_confirmation(new_page, authenticated_service, job_inputs):
    dialog_types = []

    def dismiss_dialog(dialog):
        dialog_types.append(dialog.type)
        dialog.dismiss()

    new_page.on("dialog", dismiss_dialog)
    new_page.route("**/compress", lambda route: None)
    new_page.goto(authenticated_service.url)
    submit_api_key(new_page)
    select_files(new_page, model=job_inputs.model, dataset=job_inputs.dataset)
    send_button_click(new_page, "Compress")
    upload_row = new_page.locator("#uploads > li")
    upload_row.wait_for()
    new_page.evaluate("location.reload()")
    send_button_click(new_page, "Sign out")
    assert dialog_types == ["beforeunload", "confirm"]
    assert_visible(upload_row, "uploading")

    send_button_click(upload_row, "Cancel")
    upload_row.wait_for(state="detached")
    new_page.reload()
    assert len(dialog_types) == 2


def test_form_with_another_table_clears_column_options(home_page):
    target_input = home_page.get_by_label("target", exact=True)
    select_files(home_page, dataset={"name": "a.csv", "mimeType": "", "buffer": b"id,x,price\n1,2,3\n"})
    home_page.locator("[data-option=target]").get_by_text("price").click()
    home_page.locator("[data-option=ignore]").get_by_text("id").click()
    home_page.get_by_label("time_budget").fill("7")
    send_button_click(home_page, "Remove a.csv")
    expect(target_input).to_have_value("price")
    select_files(home_page, dataset={"name": "b.csv", "mimeType": "", "buffer": b"x,count\n1,2\n"})
    home_page.locator("#column-hint").scroll_into_view_if_needed()
    assert_visible(home_page.locator("#column-hint"), "The previous table's options were cleared. 2 columns.")
    expect(target_input).to_be_empty()
    expect(home_page.get_by_label("ignore", exact=True)).to_be_empty()
    expect(home_page.get_by_label("time_budget")).to_have_value("7")


def test_sign_in_after_revoked_key_keeps_form_only_for_same_key(new_page, authenticated_service, job_inputs):
    def revoke_api_key():
        new_page.evaluate("sessionStorage.setItem('key', 'revoked'); dispatchEvent(new Event('hashchange'))")
        assert_visible(new_page.locator("#sign-in .error-message"), "not accepted")

    new_page.goto(authenticated_service.url)
    submit_api_key(new_page)
    select_files(new_page, dataset=job_inputs.dataset)
    new_page.get_by_label("target", exact=True).fill("secret")
    revoke_api_key()
    submit_api_key(new_page)
    assert_visible(new_page.locator("[data-files=dataset]"), "data.csv")

    revoke_api_key()
    submit_api_key(new_page, "key-of-bob")
    assert_visible(new_page.get_by_role("button", name="Compress"))
    expect(new_page.locator("[data-files] li, .column-picker button")).to_have_count(0)
    expect(new_page.get_by_label("target", exact=True)).to_be_empty()


def test_report_with_many_metrics_sorts_worst_first_and_counts_hidden_rows(page, search_job, tmp_path):
    report = Report(**search_job["report"])
    rmse_check = next(check for check in report.checks if check.metric == "rmse")
    increases = {f"rmse:out{index}": index / 10_000 for index in range(30)}
    report.checks = [
        rmse_check.model_copy(update={"metric": metric, "change": increase, "interval": (increase, increase)})
        for metric, increase in increases.items()
    ]
    report.original.quality = dict.fromkeys(increases, 1.0)
    report.compressed.quality = {metric: 1 + increase for metric, increase in increases.items()}
    report.goal = "fastest"
    open_report(page, report, tmp_path)
    expect(page.locator("svg", has_text="limit used")).to_contain_text("latency, ms")
    for table_name, column_name in (("checks", "check"), ("rows", "")):
        page.get_by_text(re.compile(rf"Show 18 more of the \d+ {table_name}")).click()
        assert [text for text in get_column_texts(page, column_name) if text in increases] == list(increases)[::-1]
    assert re.search(r"rmse:out29 .* 0.29% worse\n(.*\n){11}The report has 18 more metrics.", format_comparison(report))


def test_pages_in_dark_phone_and_light_desktop_layouts_are_readable(
    search_job, failed_job, home_page, job_inputs, tmp_path
):
    def assert_text_is_readable():
        for viewport, color_scheme in ((PHONE_VIEWPORT, "dark"), (DESKTOP_VIEWPORT, "light")):
            home_page.set_viewport_size(viewport)
            home_page.emulate_media(color_scheme=color_scheme)
            assert find_unreadable_text(home_page) == []

    select_files(home_page, model=job_inputs.model, dataset=job_inputs.dataset)
    home_page.locator("[data-option=ignore]").get_by_text("id", exact=True).click()
    assert_text_is_readable()
    open_report(home_page, Report(**search_job["report"]), tmp_path)
    assert {"Output y", "Quality against cost"} <= set(home_page.locator("figcaption b").all_inner_texts())
    assert_text_is_readable()


def test_swagger_ui_execute_sends_defaults_or_list_items_and_shows_response(page, authenticated_service, regressor):
    page.goto(f"{authenticated_service.url}/docs")
    page.locator("button.authorize").click()
    page.locator(".auth-container input").fill(API_KEY)
    page.keyboard.press("Enter")
    page.locator(".btn-done").click()
    page.get_by_text("/compress", exact=True).click()
    for index, (name, path) in enumerate({"model": regressor.model, "dataset": regressor.dataset}.items()):
        field = page.locator("[data-property-name]").nth(index)
        assert_visible(field.locator(".parameter__name"), re.compile(rf"{name}\s\*"))
        field.locator("input").set_input_files(path)
    page.get_by_placeholder("Prefer").clear()
    execute_button = page.locator("button.execute")
    assert_visible(execute_button, "Execute")
    with page.expect_response("**/compress") as response:
        execute_button.click()
    assert_default_job(authenticated_service, response.value.json())
    live_response = page.locator(".live-responses-table")
    assert_visible(live_response.locator("tbody .response-col_status"), "202")
    assert_visible(live_response.locator(".highlight-code"), response.value.json()["id"])

    expected_lists = {"ignore": ["id", "a, b"], "classes": ["cat", "dog"]}
    for name, items in expected_lists.items():
        field = page.locator(f"[data-property-name={name}]")
        for index, item in enumerate(items):
            field.get_by_role("button", name="Add string item").click()
            field.locator("input[type=text]").nth(index).fill(item)
    # Swagger UI debounces its inputs, and commits a pending value on blur.
    page.locator("[data-property-name=classes] input[type=text]").last.blur()
    with page.expect_response("**/compress") as response:
        execute_button.click()
    job = response.value.json()
    authenticated_service.http.post(f"/jobs/{job['id']}/cancel")
    assert Options(**job["options"]) == Options(**expected_lists)
    assert_visible(live_response.locator(".highlight-code"), job["id"])


def test_post_with_blank_browser_fields_uses_defaults(authenticated_service, regressor):
    parts = {"model": regressor.model.read_bytes(), "dataset": regressor.dataset.read_bytes()}
    parts |= dict.fromkeys(["model_data", "eval_dataset"], ("", b""))
    parts |= dict.fromkeys(["target", "limits"], (None, ""))
    assert_default_job(
        authenticated_service, authenticated_service.http.post("/compress", files=parts).raise_for_status().json()
    )
