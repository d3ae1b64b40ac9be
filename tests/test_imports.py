from tests.helpers import run


def test_extras_are_imported_only_on_use():
    extras = "av soundfile soxr s3fs aiohttp matplotlib lightning"
    script = f"""
import sys
sys.modules.update(dict.fromkeys({extras!r}.split()))
import wds_stages.cli.main, wds_stages as ws
ws.load_audio()
"""
    assert "'audio' extra of wds-stages" in run("-c", script, succeeds=False)
