"""Operate the editor in Chromium."""

from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

TIMEOUT_MILLISECONDS = 120_000
_FIT_MARGIN = 24  # As in viewport.js.


@contextmanager
def open_page(browser):
    """Open a tab, and check at the end that no script failed, and that nothing was loaded from outside."""
    page = browser.new_page(viewport={"width": 1360, "height": 820})
    page.set_default_timeout(TIMEOUT_MILLISECONDS)
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    urls = []
    errors = []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    page.context.close()
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "data:")) for url in urls)


def assert_accessible(page):
    """Run axe on the current state of `page`, in both themes."""
    for color_scheme in ("dark", "light"):
        page.emulate_media(color_scheme=color_scheme)
        results = Axe().run(page)
        assert not results.violations_count, results.generate_report()


class EditorDriver:
    """Operates the editor in `page`. Points are in pixels of an image of `image_size` that is fitted to the canvas."""

    def __init__(self, page, image_size):
        self.page = page
        self.boxes = page.locator("#boxes > :not(.suggestion)")
        self.suggestions = page.locator("#boxes > .suggestion")
        self._image_size = image_size

    def wait_for_image(self, name):
        expect(self.page.locator("#image-name")).to_contain_text(name)
        expect(self.page.get_by_role("button", name="Fit the image")).to_be_enabled()

    def wait_until_saved(self):
        expect(self.page.locator("#save-status")).to_have_text("Saved")

    def locate_point(self, x, y):
        canvas = self.page.locator("#canvas").bounding_box()
        width, height = self._image_size
        scale = min((canvas["width"] - 2 * _FIT_MARGIN) / width, (canvas["height"] - 2 * _FIT_MARGIN) / height)
        return (
            canvas["x"] + canvas["width"] / 2 + (x - width / 2) * scale,
            canvas["y"] + canvas["height"] / 2 + (y - height / 2) * scale,
        )

    def click(self, x, y):
        self.page.mouse.click(*self.locate_point(x, y))

    def drag(self, x0, y0, x1, y1):
        self.drag_on_screen(self.locate_point(x0, y0), self.locate_point(x1, y1))

    def drag_on_screen(self, start, end, button="left"):
        self.page.mouse.move(*start)
        self.page.mouse.down(button=button)
        self.page.mouse.move(*end)
        self.page.mouse.up(button=button)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def download(self, button_name, path):
        with self.page.expect_download() as download:
            self.click_button(button_name)
        download.value.save_as(path)
        return path
