"""Drive the page in headless Chromium, against the service's application with stub replicas."""

import json

import pytest
from PIL import Image
from playwright.sync_api import expect

import devit
from jobs.demo import read_sample_image
from prototypes.annotations.reading import read_annotations
from prototypes.bank.schema import LabelIssue
from tests.jobs.serve.browser import EditorDriver, assert_accessible, open_page
from tests.jobs.serve.stub_service import TOKEN, make_stub_bank
from tests.tools import encode_test_image, make_coco_annotations, open_sample_image

COINS_SIZE = 384, 303
FIRST_COIN = [22, 35, 68, 75]
SECOND_COIN = [81, 39, 121, 75]
THIRD_COIN = [131, 29, 180, 74]


@pytest.fixture
def coins_route(stub_service):
    """The route of the image of the project "coins", which has one box."""
    route = stub_service.upload_image("coins", "coins.png", read_sample_image("coins.png"))
    stub_service.save_boxes(route, [("coin", FIRST_COIN)])
    return route


def open_project(page, service, image_name="coins.png", image_size=COINS_SIZE):
    page.goto(f"{service.url}/?project=coins#token={TOKEN}")
    editor = EditorDriver(page, image_size)
    editor.wait_for_image(image_name)
    return editor


def test_new_project_is_drawn_exported_and_survives_a_reload_and_a_restart(page, stub_service, tmp_path):
    page.goto(stub_service.url)
    for token, explanation in (("wrong", "that devit printed"), (TOKEN, "not the service's")):
        expect(page.get_by_role("dialog")).to_contain_text(explanation)
        page.get_by_role("textbox", name="Access token").fill(token)
        page.keyboard.press("Enter")
    page.get_by_label("Project name").fill("my coins")
    page.keyboard.press("Enter")
    expect(page.locator("#project-name-error")).to_contain_text("without spaces")
    page.get_by_label("Project name").fill("coins")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Drop images here", exact=True)).to_be_visible()

    contents = {
        "coins.tif": encode_test_image(open_sample_image("coins.png"), "TIFF"),  # No browser decodes it.
        "notes.txt": b"text",
        "rocket.jpg": read_sample_image("rocket.jpg"),
    }
    page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in contents.items()])
    expect(page.locator("#messages")).to_contain_text("notes.txt: not an image")
    editor = EditorDriver(page, COINS_SIZE)
    editor.wait_for_image("coins.tif")
    editor.drag(*FIRST_COIN)
    page.get_by_role("textbox", name="Class name").fill("coin")
    editor.press("Enter")
    expect(editor.boxes).to_have_count(1)
    page.get_by_label("Add a class").fill("<b>token")
    editor.drag(*SECOND_COIN)  # It takes the focus, so the next keys do not edit the name.
    editor.drag(*THIRD_COIN)
    editor.press("Control+z", "Backspace")
    expect(editor.boxes).to_have_text(["coin46×40", "<b>token40×36"])
    editor.press("ArrowRight")
    editor.wait_for_image("rocket.jpg")
    editor.wait_until_saved()
    page.reload()
    editor.wait_for_image("rocket.jpg")
    editor.press("ArrowLeft")
    expect(editor.boxes).to_have_count(2)

    stub_service.stop()
    editor.drag(*THIRD_COIN)
    expect(page.locator("#save-status")).to_contain_text("Not saved yet")
    stub_service.start()
    editor.wait_until_saved()
    page.reload()
    expect(editor.boxes).to_have_count(3)
    assert TOKEN not in page.url

    annotations = read_annotations(editor.download("Export COCO", tmp_path / "coins.zip"))
    assert [(instance.label, instance.box) for instance in annotations.images[0].instances] == [
        (label, pytest.approx(box, abs=0.5))
        for label, box in (("coin", FIRST_COIN), ("<b>token", SECOND_COIN), ("coin", THIRD_COIN))
    ]


def test_pointer_moves_resizes_relabels_and_deletes_with_undo_and_redo(page, stub_service, coins_route):
    stub_service.client.post("/v1/projects/coins/classes", json={"name": "token"})
    editor = open_project(page, stub_service)
    states = [[("coin", FIRST_COIN)]]

    def assert_stored(*boxes):
        editor.wait_until_saved()
        assert stub_service.read_boxes(coins_route) == list(boxes)

    def assert_new_state(*boxes):
        assert_stored(*boxes)
        states.append(boxes)

    editor.click(45, 55)
    editor.drag(45, 55, 145, 105)
    assert_new_state(("coin", [122, 85, 168, 125]))
    editor.drag(168, 125, 200, 150)
    assert_new_state(("coin", [122, 85, 200, 150]))
    editor.drag(122, 120, -8, 0)  # An edge moves along one axis, and stops at the image's border.
    assert_new_state(("coin", [0, 85, 200, 150]))
    editor.press("2")
    assert_new_state(("token", [0, 85, 200, 150]))
    editor.press("Delete")
    assert_new_state()
    for state in states[-2::-1]:
        editor.press("Control+z")
        assert_stored(*state)
    editor.press("Control+Shift+z", "Control+y")
    assert_stored(*states[2])

    editor.press("Escape")
    editor.drag(140, 100, 160, 120)  # Within a box that is not selected, a drag draws.
    editor.click(150, 110)
    expect(page.locator("#selection")).to_have_text("token, 20×20 at 140, 100")
    page.get_by_role("button", name="Rename token").focus()
    editor.press("Enter")
    page.get_by_role("textbox", name="Class name").fill("medal")
    editor.press("Enter")
    expect(editor.boxes).to_have_text(["coin78×65", "medal20×20"])
    editor.click_button("Delete image")
    editor.click_button("Delete")
    expect(page.get_by_text("Drop images here", exact=True)).to_be_visible()


def test_zoom_shows_full_resolution_and_small_objects_can_be_marked(page, stub_service):
    image = Image.new("L", (4200, 1500))
    image.paste(255, (3000, 700, 3001, 701))  # The preview averages this pixel away.
    route = stub_service.upload_image("coins", "large.png", encode_test_image(image))
    stub_service.client.post("/v1/projects/coins/classes", json={"name": "dot"})
    editor = open_project(page, stub_service, "large.png", image.size)
    x, y = map(round, editor.locate_point(1000, 700))
    editor.drag_on_screen((x, y), (x + 3, y + 2))
    expect(editor.boxes).to_have_count(1)

    x, y = map(round, editor.locate_point(3000, 700))
    page.mouse.move(x, y)
    with page.expect_response("**/tiles/0/2/0"):
        page.mouse.wheel(0, -1750)  # A factor of 32.
    editor.drag_on_screen((x, y), (x - 100, y), button="right")
    editor.drag_on_screen((x - 140, y - 40), (x - 60, y + 40))
    editor.wait_until_saved()
    assert stub_service.read_boxes(route)[1] == ("dot", pytest.approx([2994, 694, 3006, 706], abs=3))
    editor.press("h")
    page.mouse.move(0, 0)
    page.evaluate(
        """async () => {
            const { width, height } = canvas;
            const isWhite = (value, index) => index % 4 === 0 && value > 200;
            for (let frame = 0; frame < 1000; frame++) {
                await new Promise(requestAnimationFrame);
                if (canvas.getContext("2d").getImageData(0, 0, width, height).data.some(isWhite)) return;
            }
            throw new Error("the white pixel is not drawn");
        }"""
    )


def test_labels_overlap_no_small_box_and_no_other_label(page, stub_service):
    page.goto(f"{stub_service.url}/#token={TOKEN}")
    boxes = [[x, y, x + 12, y + 12] for x in range(100, 200, 20) for y in range(100, 200, 20)]
    rectangles = page.evaluate(
        """async (boxes) => {
            const { placeLabels } = await import("./page/labels.js");
            return placeLabels(boxes.map((box) => ({ box, width: 60 })), boxes, [0, 0, 400, 400]).filter(Boolean);
        }""",
        boxes,
    )
    assert 4 <= len(rectangles) < len(boxes)
    for index, (x0, y0, x1, y1) in enumerate(rectangles):
        assert all(x1 <= box[0] or box[2] <= x0 or y1 <= box[1] or box[3] <= y0 for box in boxes + rectangles[:index])


def test_keyboard_alone_edits_boxes_and_each_view_is_accessible(page, stub_service, coins_route):
    stub_service.replicas.candidates = [{"label": "coin", "score": 0.9, "box": SECOND_COIN}]
    stub_service.replicas.label_issues = [LabelIssue(image="", box="1", marked="coin", reason="looks like token")]
    editor = open_project(page, stub_service)
    editor.press("n", *["Shift+ArrowRight"] * 3, "Alt+ArrowDown", "0")
    editor.wait_until_saved()
    assert stub_service.read_boxes(coins_route)[1] == ("_negative", pytest.approx([177, 133, 213, 171], abs=1))
    editor.press("Control+z", "Control+z", "Control+z")  # The three moves are one step.
    expect(page.locator("#selection")).to_contain_text("at 173, 133")
    editor.press("b")
    expect(editor.suggestions).to_have_count(1)
    editor.press("ArrowDown")
    expect(page.locator("#selection")).to_contain_text("Suggested coin")
    assert_accessible(page)
    editor.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Accept the suggestion")
    assert_accessible(page)
    page.goto(stub_service.url)
    expect(page.locator("#banks")).to_contain_text("Not fitted")
    assert_accessible(page)


@pytest.mark.parametrize(
    ("choice", "expected_boxes"), [("Keep both", [SECOND_COIN, THIRD_COIN]), ("Discard mine", [SECOND_COIN])]
)
def test_conflicting_edit_from_a_second_tab_is_noticed(
    page, browser, stub_service, coins_route, choice, expected_boxes
):
    first_editor = open_project(page, stub_service)
    with open_page(browser) as second_page:
        second_editor = open_project(second_page, stub_service)
        second_page.route("**/v1/projects/coins", lambda route: route.abort())  # No poll precedes its edit.
        first_editor.drag(*SECOND_COIN)
        first_editor.press("ArrowDown", "Delete")
        first_editor.wait_until_saved()
        second_editor.drag(*THIRD_COIN)
        expect(second_page.get_by_role("dialog")).to_contain_text("changed elsewhere")
        assert stub_service.read_boxes(coins_route) == [("coin", SECOND_COIN)]
        second_editor.click_button(choice)
        expect(second_editor.boxes.first).to_have_text("coin40×36")
        second_editor.wait_until_saved()
    assert stub_service.read_boxes(coins_route) == [("coin", box) for box in expected_boxes]
    expect(first_editor.boxes).to_have_count(len(expected_boxes))


def test_suggestions_are_accepted_rejected_and_fixed_and_thresholds_reach_the_download(
    page, stub_service, coins_route, tmp_path
):
    scored_boxes = [(0.9, FIRST_COIN), (0.8, SECOND_COIN), (0.7, THIRD_COIN), (0.6, [20, 200, 60, 240])]
    scored_boxes.append((0.3, [100, 200, 140, 240]))
    stub_service.replicas.candidates = [{"label": "coin", "score": score, "box": box} for score, box in scored_boxes]
    stub_service.replicas.label_issues = [LabelIssue(image="", box="1", marked="coin", reason="looks like token")]
    editor = open_project(page, stub_service)
    editor.click_button("Build")
    expect(editor.suggestions).to_have_count(3)  # One more is on the example, and one is below the threshold.
    expect(page.locator("#bank-kind")).to_have_text("Not fitted")
    expect(editor.boxes).to_contain_text("looks like token")
    editor.click(100, 55)
    editor.press("a", "x")  # Each selects the next suggestion.
    editor.drag(60, 240, 70, 250)
    editor.wait_until_saved()
    assert stub_service.read_boxes(coins_route)[1:] == [
        ("coin", SECOND_COIN),
        ("_negative", THIRD_COIN),
        ("coin", [20, 200, 70, 250]),
    ]
    expect(editor.suggestions).to_have_count(0)

    with page.expect_response("**/thresholds"):
        page.get_by_label("Threshold of coin").fill("0.25")
    expect(editor.suggestions).to_have_count(1)
    assert stub_service.replicas.detection_count == 1
    page.reload()
    expect(editor.suggestions).to_have_count(1)
    description = devit.describe_bank(editor.download("Download", tmp_path / "bank.safetensors"))
    assert description["classes"][0]["threshold"] == 0.25
    editor.click_button("coins.png: looks like token")
    expect(page.locator("#selection")).to_contain_text("at 22, 35")


def test_fit_shows_progress_can_be_cancelled_and_excludes_later_edits(page, stub_service, coins_route):
    replicas = stub_service.replicas
    replicas.may_finish.clear()
    editor = open_project(page, stub_service)
    status = page.locator("#build-status")
    editor.click_button("Fit")
    expect(status).to_have_text("Encoding: 1 of 4")
    editor.click_button("Cancel")
    expect(status).to_contain_text("Draw a few boxes")
    assert replicas.cancelled_count == 1

    editor.click_button("Fit")
    expect(status).to_have_text("Encoding: 1 of 4")
    editor.drag(*SECOND_COIN)
    editor.wait_until_saved()
    replicas.may_finish.set()
    expect(page.locator("#bank-kind")).to_have_text("Fitted")
    expect(status).to_contain_text("not in the bank")
    editor.click_button("Rebuild")
    expect(page.get_by_role("dialog")).to_contain_text("Replace the fitted bank?")
    editor.click_button("Replace")
    expect(status).to_contain_text("up to date")


def test_banks_of_the_api_are_listed_and_the_selection_survives_a_reload(page, stub_service, coins_route):
    for name in ("apples", "pears"):
        (stub_service.bank_directory / f"{name}.safetensors").write_bytes(make_stub_bank({name: 1}))
    stub_service.replicas.candidates = [{"label": "pears", "score": 0.9, "box": SECOND_COIN}]
    editor = open_project(page, stub_service)
    page.get_by_label("Bank for suggestions").select_option("pears")
    page.reload()
    expect(editor.suggestions).to_contain_text("pears")
    editor.click_button("Accept all")
    expect(page.locator("#classes")).to_contain_text("pears")

    page.get_by_role("link", name="devit").click()
    stub_service.replicas.may_finish.clear()
    annotations = json.dumps(make_coco_annotations({"a.png": [("plum", [1, 1, 5, 5])]}))
    stub_service.client.put("/v1/banks/plums?fit=true", files={"files": ("annotations.json", annotations.encode())})
    expect(page.locator("#banks")).to_contain_text("Encoding: 1 of 4")
    editor.click_button("Delete the bank pears")
    editor.click_button("Delete")
    expect(page.locator("#banks strong")).to_have_text(["apples", "plums"])


def test_api_docs_load_no_external_resource(page, stub_service):
    page.goto(f"{stub_service.url}/docs")
    expect(page.get_by_text("/v1/detect", exact=True)).to_be_visible()


def test_cross_origin_request_is_rejected_before_token_check(page, stub_service, mock_server):
    mock_server.responses["/"] = 200, {"Content-Type": "text/html"}, b"<p>Another site"
    page.goto(mock_server.url)
    forbidden_metric = 'devit_requests_total{route="other",status="403"}'
    assert forbidden_metric not in stub_service.client.get("/metrics").raise_for_status().text
    page.evaluate(
        "url => fetch(url, {method: 'POST', mode: 'no-cors', body: 'x'}).catch(() => {})",
        f"{stub_service.url}/v1/detect",
    )
    assert forbidden_metric in stub_service.client.get("/metrics").text
