"""Open a report in Chromium."""

from contextlib import contextmanager


@contextmanager
def open_checked_page(browser, allowed_error=None):
    """Yield a page. A network request, dialog or error, other than a console error with `allowed_error`, fails."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, timezone_id="UTC")
    errors = []

    def record_console_error(message):
        if message.type == "error" and not (allowed_error and allowed_error in message.text):
            errors.append(message.text)

    def record_network_request(request):
        if not request.url.startswith(("file:", "blob:")):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    page.on("console", record_console_error)
    page.on("request", record_network_request)
    yield page
    page.close()
    assert not errors


def load_report(page, directory, fragment=""):
    """Load the report of a results directory as a new document, and return `page`."""
    page.goto("about:blank")
    page.goto(f"{(directory / 'report' / 'index.html').as_uri()}#{fragment}")
    return page
