import pytest

from actors.runtime.cluster import connect_to_ray


@pytest.mark.ray
def test_private_ray_apis_still_behave_as_expected(capsys, monkeypatch):
    with connect_to_ray(cpu_count=3):
        from ray._private.worker import print_to_stdstream

        from actors.runtime.private_api import get_available_resources_per_node, resolve_auto_address
        from actors.runtime.resources import get_current_node_id

        assert get_available_resources_per_node()[get_current_node_id()]["CPU"] == 3
        monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
        assert resolve_auto_address() == "127.0.0.1:1"
        # The call with which Ray's listener thread reports a dead worker.
        print_to_stdstream({"lines": ["A worker died"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    assert "A worker died" not in capsys.readouterr().out
