"""How long an admin waits for the review pages in a browser, and for the HTTP API."""

from functools import partial

from benchmarks.timings import REPEAT_COUNT

ARE_IMAGES_LOADED = """() => [...document.images].every((image) => image.naturalWidth
    || !image.checkVisibility() || image.getBoundingClientRect().top > innerHeight)"""
API_TABLE = "HTTP API"


def send_request(api, method, route, **body):
    """Send a request and read its whole response. Raise HTTPError if it fails."""
    api.request(method, route, json=body or None).raise_for_status()


def list_class_ids(api):
    """Return the ids of the classes, the largest first."""
    classes = sorted(api.request_json("GET", "classes"), key=lambda each: -each["size"])
    return [each["id"] for each in classes]


def list_task_ids(api, class_id, count):
    images = api.request_json("GET", f"classes/{class_id}/images?limit={count}")
    return [image["task_id"] for image in images]


def time_pages(timings, api, page):
    """Time each page until its visible images have loaded. The first visit creates thumbnails."""
    largest_id = list_class_ids(api)[0]
    routes = {
        "Overview": "",
        "Classes": "classes",
        "One class": f"class?id={largest_id}",
        "Divide a class": f"divide?id={largest_id}",
        "Duplicates": "duplicates",
        "Outliers": "outliers",
        "Junk": "junk",
        "Names": "names",
        "Search by example": f"search?like={list_task_ids(api, largest_id, 1)[0]}",
        "Suspects": "suspects",
        "Audit": "audit",
        "History": "history",
        "Export": "export",
        "Map": "map",  # last, since its layout continues in the background
    }
    page.goto(f"{api.pages}export#token={api.token}")
    page.get_by_role("button", name="Sign out").wait_for()

    def load_page(route):
        response = page.goto(api.pages + route, wait_until="domcontentloaded")
        assert response.ok, f"GET {route} returned HTTP {response.status}"
        if route == "map":
            page.locator("#legend button").first.wait_for()
        page.wait_for_function(ARE_IMAGES_LOADED)

    for title, route in routes.items():
        timings.measure_action("Page, first visit", title, load_page, route)
        if route == "map":
            timings.measure_action(
                API_TABLE, "The map's final layout", send_request, api, "GET", route
            )
        timings.measure_action("Page", title, load_page, route, count=REPEAT_COUNT)


def time_reads(timings, api, add_answer, image_file):
    """Time the API's reads and downloads."""
    measure_action = partial(timings.measure_action, API_TABLE)

    def classify_image():
        api.post("classify", files={"file": image_file.read_bytes()}).raise_for_status()

    measure_action("Status", send_request, api, "GET", "status", count=REPEAT_COUNT)
    add_answer()
    routes = {
        "Classes, right after an answer": "classes",
        "Labels as CSV": "export",
        "Labels as Label Studio tasks": "export?format=label-studio",
        "Train and download the model": "export/model",
    }
    for title, route in routes.items():
        measure_action(title, send_request, api, "GET", route)
    measure_action("Classify an image", classify_image, count=REPEAT_COUNT)


def time_edits(timings, api):
    """Time each edit together with the read that shows its effect, as on the page."""
    class_ids = list_class_ids(api)
    count = min(REPEAT_COUNT, len(class_ids) // 2)
    request = partial(send_request, api)

    def rename_class(index):
        request("PATCH", f"classes/{class_ids[index]}", name=f"name {index}")

    def confirm_images(index):
        images = list_task_ids(api, class_ids[index], 40)
        request("POST", f"classes/{class_ids[index]}/images", images=images)

    def merge_classes(index):
        request("POST", f"classes/{class_ids[index]}/merge", other=class_ids[-1 - index])

    def undo_merge(index):
        request("POST", f"edits/{api.request_json('GET', 'edits')[index]['id']}/undo")

    def set_parent(index):
        request("POST", "parents", classes=[class_ids[index]], name="parent")

    def divide_class(index):
        subgroups = api.get(f"classes/{class_ids[index]}/subgroups")
        subgroups.raise_for_status()
        examples = subgroups.json()[-1]["images"]
        request("POST", f"classes/{class_ids[index]}/divide", parts=[examples])

    def edit_and_reload(edit, indices):
        edit(index := next(indices))
        request("GET", f"{api.pages}class-rows?id={class_ids[index]}")

    for title, edit, edit_count in (
        ("Rename a class", rename_class, count),
        ("Confirm 40 images", confirm_images, count),
        ("Merge two classes", merge_classes, count),
        ("Undo", undo_merge, count),
        ("Set a parent class", set_parent, count),
        ("Divide a class", divide_class, 1),
    ):
        indices = iter(range(edit_count))
        timings.measure_action(API_TABLE, title, edit_and_reload, edit, indices, count=edit_count)
    start_audit = partial(request, "POST", "audit", size=100)
    timings.measure_action(API_TABLE, "Start an audit of 100", start_audit)
