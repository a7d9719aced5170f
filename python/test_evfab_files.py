"""The reader, against files that the command in EVFAB writes and inspects."""

import json
import os
import struct
import subprocess
from pathlib import Path
from typing import Any

import evfab_files
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest as xxh3

ROOT = Path(__file__).parent.parent
FROZEN = ROOT / "experiment/tests/files/run000041-builder003-0000.evfab"


def evfab(folder: Path, arguments: str) -> dict[str, Any]:
    done = subprocess.run([os.environ["EVFAB"], *arguments.split(), "--json"], cwd=folder, capture_output=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def sums(path: Path) -> dict[str, Any]:
    """What `evfab inspect` gives, with the digest made as the manual says."""
    damage: list[evfab_files.Damage] = []
    events = list(evfab_files.events(path, damage.append))
    fragments = [(event.id, source, xxh3(data.data)) for event in events for source, data in event.payloads.items()]
    return {
        "events": len(events),
        "incomplete": sum(bool(event.missing) for event in events),
        "digest": f"{sum(xxh3(struct.pack('<3Q', *fragment)) for fragment in fragments) % 2**64:016x}",
        "damaged_places": len(damage),
    }


def test_a_run_with_a_crashed_source_and_missing_files_has_the_sums_of_inspect(tmp_path: Path) -> None:
    (tmp_path / "crash.plan").write_text("evfab-plan 1\ncrash node=node1 at=20ms\n")
    shape = "--sources 3 --builders 2 --source-size 2=900 --block-events 37 --rate 100000 --events 5003"
    evfab(tmp_path, f"events {shape} --first-id 1099511627776 --plan crash.plan --output data --file-size 300K")
    data = tmp_path / "data"
    ids = [event.id for event in evfab_files.events(data)]
    assert ids == sorted(set(ids)) and ids[0] == 2**40 and sums(data)["incomplete"] > 0
    assert sums(data).items() <= evfab(tmp_path, "inspect data").items()
    files = sorted(data.iterdir())
    files[1].unlink()
    files[-1].unlink()
    assert sums(data).items() <= evfab(tmp_path, "inspect data").items() and sums(data)["damaged_places"] == 2


def test_payloads_of_one_length_are_a_matrix_that_views_the_file(tmp_path: Path) -> None:
    evfab(tmp_path, "events --nodes 1 --size 40 --std-dev 0 --events 7 --output data --notes cosmics")
    (block,) = evfab_files.blocks(tmp_path / "data")
    fragments = block.sources[0]
    assert fragments.matrix().tolist() == [[event * 31 % 256 ^ at for at in range(40)] for event in range(7)]
    matrix = fragments.matrix("<u2")
    assert matrix.shape == (7, 20) and np.shares_memory(matrix, fragments[3]) and not matrix.flags.writeable
    assert evfab_files.header(next((tmp_path / "data").iterdir()))["notes"] == "cosmics"
    with pytest.raises(ValueError, match="one by one"):
        next(evfab_files.blocks(FROZEN)).sources[0].matrix()


def test_a_file_cut_or_changed_anywhere_gives_the_whole_blocks(tmp_path: Path) -> None:
    whole, path = FROZEN.read_bytes(), tmp_path / "changed.evfab"
    places, at = [], whole.index(b"EVBK")
    for block in evfab_files.blocks(FROZEN):
        places.append((range(at, at := at + struct.unpack_from("<Q", whole, at + 24)[0]), block.ids))
    assert len(places) > 2 and sums(FROZEN).items() <= evfab(tmp_path, f"inspect {FROZEN}").items()
    for at in range(len(whole)):
        cut = whole[:at], [ids for place, ids in places if place.stop <= at]
        changed = whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :], [i for place, i in places if at not in place]
        for contents, expected in [cut, changed]:
            path.unlink(missing_ok=True)
            path.write_bytes(contents)
            damage: list[evfab_files.Damage] = []
            assert [block.ids for block in evfab_files.blocks(path, damage.append)] == expected and len(damage) == 1
    with pytest.raises(evfab_files.Damage):
        list(evfab_files.blocks(path))


def test_the_manuals_example_runs(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    page = (ROOT / "docs/run-files.md").read_text()
    for line in page.split("```sh\n")[1].split("```")[0].splitlines():
        assert evfab(tmp_path, line.split("#")[0].removeprefix("evfab "))
    monkeypatch.chdir(tmp_path)
    names: dict[str, Any] = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert names["event"].id == 10_006
