import pytest

from ml_backend.errors import BfalError
from ml_backend.pool.class_catalogue import MAX_NAMES, CatalogueEntry, read_catalogue
from tests.test_docs import read_example


def read_text_catalogue(directory, text, name="classes.csv"):
    (directory / name).write_bytes(text.encode())
    return read_catalogue(directory / name)


def test_a_list_keeps_commas_and_takes_a_name_once(tmp_path):
    entries = read_text_catalogue(
        tmp_path, "\ufeffMilk, 3%\r\n\r\n  Kiwi \r\nkiwi\r\nname", "list.txt"
    )
    assert entries == (CatalogueEntry("Milk, 3%"), CatalogueEntry("Kiwi"), CatalogueEntry("name"))


def test_the_manuals_table(tmp_path):
    (tmp_path / "photos").mkdir()
    photos = tuple(tmp_path / "photos" / name for name in ("sku-104-front.jpg", "sku-104-side.jpg"))
    for photo in photos:
        photo.touch()
    assert read_text_catalogue(tmp_path, read_example("names.md", "csv")) == (
        CatalogueEntry("Granny Smith", "a green apple"),
        CatalogueEntry("SKU-104", "a carton of oat milk, 1 litre", photos),
    )


def test_a_spreadsheets_table(tmp_path):
    text = 'Products 2026;;\r\n;;\r\nPrice;"Description";NAME\r\n1,50;"green; sour";Lime\r\n;;\r\n'
    assert read_text_catalogue(tmp_path, text) == (CatalogueEntry("Lime", "green; sour"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,image\nKiwi,\nLime,lime.jpg", "line 3: there is no file 'lime.jpg'"),
        ("name,image\nKiwi,classes.csv", "line 2: 'classes.csv' is not an image"),
        ("name,description\n,green", "line 2: it has no name"),
        ("name,description\nKiwi,a\nLime,\nkiwi,b", "line 4: 'kiwi' has another description"),
        ("name,description\nKiwi,small, brown", "line 2: it has more cells"),
        ('name,description\nKiwi,a\nLime,"green', "after line 2: .*check the quotes"),
        ("product,photo\nKiwi,kiwi.jpg", "line 1: a table needs a column headed `name`"),
        ("name\n" + "x" * 201, "line 2: the name is longer"),
        ("Kiwi\nlabel\nLime", "line 2: 'label' could be a header or a class"),
        ("description\ngreen", "needs a column headed `name`"),
        ("name\n", "has no names"),
        ("name\n" + "\n".join(map(str, range(MAX_NAMES + 1))), "line 10002: the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_catalogue_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(BfalError, match=message):
        read_text_catalogue(tmp_path, text)


def test_a_csv_file_of_one_column_needs_no_header(tmp_path):
    assert read_text_catalogue(tmp_path, 'Kiwi\n"Milk, 3%"\n') == (
        CatalogueEntry("Kiwi"),
        CatalogueEntry("Milk, 3%"),
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "class\nno\n007\n"),
        ("classes.txt", "Class\nno\n007\n"),
        ("classes.json", '["no", "007"]'),
        ("data.yaml", "nc: 2\nnames: [no, 007]"),
        ("data.yml", "names:\n  0: no\n  1: 007"),
        ("coco.json", '{"categories": [{"id": 1, "name": "no"}, {"id": 2, "name": "007"}]}'),
        ("template.xml", '<View><Choice value="no"/><Choice value="007"/></View>'),
    ],
)
def test_each_format_gives_only_its_names_as_text(tmp_path, name, text):
    assert [entry.name for entry in read_text_catalogue(tmp_path, text, name)] == ["no", "007"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", "nc: 2"), ("a.json", "[[1]]"), ("a.json", "[")]
)
def test_a_document_without_a_list_of_names_is_refused(tmp_path, name, text):
    with pytest.raises(BfalError, match=r"list of class names|line 1: invalid JSON"):
        read_text_catalogue(tmp_path, text, name)
