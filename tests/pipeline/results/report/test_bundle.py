from pipeline.results.report.bundle import ReportBundle


def test_publishing_deletes_only_files_that_the_new_version_does_not_use(tmp_path):
    first_bundle = ReportBundle(tmp_path)
    first_bundle.add_file("pictures/retained.jpg", b"1")
    first_bundle.add_file("pictures/unused.jpg", b"2")
    old_script_url = first_bundle.add_data_script("renderReport", {"version": 1})
    report_directory = first_bundle.publish_page("page.html", script_urls=[old_script_url]).parent

    second_bundle = ReportBundle(tmp_path)
    second_bundle.retain_files(["pictures/retained.jpg"])
    new_script_url = second_bundle.add_data_script("renderReport", {"version": 2})
    assert (report_directory / old_script_url).exists()

    second_bundle.publish_page("page.html", script_urls=[new_script_url])
    assert [path.name for path in (report_directory / "pictures").iterdir()] == ["retained.jpg"]
    assert not (report_directory / old_script_url).exists()
    assert (report_directory / new_script_url).exists()


def test_template_variables_are_escaped(tmp_path):
    index_path = ReportBundle(tmp_path).publish_page("site.html", site_name="</title><b>", site_stylesheet_url="a.css")
    assert "<title>Scan quality: &lt;/title&gt;&lt;b&gt;</title>" in index_path.read_text()
