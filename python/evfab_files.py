"""Reads evfab's run files, version 1. Payloads are read-only NumPy views of the mapped file."""

from __future__ import annotations

import heapq
import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

__all__ = ["Block", "Damage", "Event", "Fragments", "blocks", "events", "header"]

_PREFIX = struct.Struct("<8sIII")
_RECORD = struct.Struct("<4sIIIQQQQQQQII")
_SHARE = struct.Struct("<IIII")
_FRAGMENT = struct.Struct("<QQII")


class Damage(Exception):
    """Something is wrong with a file. The blocks around it still read."""


@dataclass(frozen=True)
class Fragments:
    """One source's fragments of a block. Payload i is data[starts[i] : starts[i] + lengths[i]]."""

    ids: NDArray[np.uint64]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    data: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return self.data[self.starts[index] : self.starts[index] + self.lengths[index]]

    def matrix(self, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """A view with a row for each payload. They must all have one length."""
        length, size = int(self.lengths[0]) if len(self) else 0, np.dtype(dtype).itemsize
        if (self.lengths != length).any() or length % size:
            raise ValueError(f"the payloads are not all the same multiple of {size} bytes; index them one by one")
        return self.data.reshape(len(self), _FRAGMENT.size + length)[:, _FRAGMENT.size :].view(dtype)


class Event(NamedTuple):
    """The payloads of one id, by source. `missing` has the sources that it should have and lacks."""

    id: int
    payloads: dict[int, NDArray[np.uint8]]
    missing: list[int]
    is_corrupt: bool


@dataclass(frozen=True)
class Block:
    """The events of a range of ids. `sources` has the fragments of each rank."""

    run_number: int
    ids: range
    event_count: int
    sources: dict[int, Fragments]
    required: list[int]
    unheard: list[int]
    corrupt: list[int]

    def events(self) -> Iterator[Event]:
        """Its events, by ascending id."""
        corrupt = set(self.corrupt)
        payloads: dict[int, dict[int, NDArray[np.uint8]]] = {event: {} for event in corrupt}
        for source, fragments in self.sources.items():
            for index, event in enumerate(fragments.ids.tolist()):
                payloads.setdefault(event, {})[source] = fragments[index]
        for event, found in sorted(payloads.items()):
            yield Event(event, found, [source for source in self.required if source not in found], event in corrupt)


class _Record(NamedTuple):
    magic: bytes
    checksum: int
    file_id: int
    table_checksum: int
    number: int
    length: int
    run_number: int
    first_id: int
    end_id: int
    events: int
    id_offset: int
    shares: int
    corrupt: int


def _starts(message: memoryview) -> NDArray[np.int64]:
    """Where each header is. Fragments of one length are found without a loop."""
    step = _FRAGMENT.unpack_from(message)[1] if message else 0
    if step >= _FRAGMENT.size and len(message) % step == 0:
        if (np.ndarray(len(message) // step, "<u8", message, 8, step) == step).all():
            return np.arange(0, len(message), step, dtype=np.int64)
    starts, at = [], 0
    while at < len(message):
        length = _FRAGMENT.unpack_from(message, at)[1]
        if not _FRAGMENT.size <= length <= len(message) - at:
            raise ValueError("has wrong fragments")
        starts.append(at)
        at += length
    return np.array(starts, np.int64)


def _fragments(message: memoryview, id_offset: int) -> Fragments:
    data, starts = np.frombuffer(message, np.uint8), _starts(message)
    ids = data[starts[:, None] + np.arange(8)].view("<u8")[:, 0] + np.uint64(id_offset)
    return Fragments(ids, starts + _FRAGMENT.size, np.diff(starts, append=len(data)) - _FRAGMENT.size, data)


def _block(record: _Record, body: memoryview) -> Block:
    shares_end = record.shares * _SHARE.size
    at = shares_end + 8 * record.corrupt
    if _RECORD.size + len(body) < record.length:
        raise ValueError("is cut short")
    if at > len(body) or zlib.crc32(body[:at]) != record.table_checksum:
        raise ValueError("has a damaged table")
    corrupt = [event for (event,) in struct.iter_unpack("<Q", body[shares_end:at])]
    block = Block(record.run_number, range(record.first_id, record.end_id), record.events, {}, [], [], corrupt)
    for source, flags, length, checksum in _SHARE.iter_unpack(body[:shares_end]):
        message, at = body[at : at + length], at + length
        if len(message) < length or zlib.crc32(message) != checksum:
            raise ValueError(f"fails the checksum of source {source}")
        block.sources[source] = _fragments(message, record.id_offset)
        block.required.extend([source] if flags & 1 else [])
        block.unheard.extend([source] if flags & 2 else [])
    return block


class _File:
    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            is_empty = os.fstat(file.fileno()).st_size == 0
            self.data = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.path, self.start, self.number, self.is_continued = path, 0, 0, False
        self.file_id: int | None = None
        self.header: dict[str, Any] | None = None
        magic, checksum, version, length = _PREFIX.unpack(self.data[: _PREFIX.size].ljust(_PREFIX.size, b"\0"))
        end = _PREFIX.size + length
        if magic == b"EVFABRUN" and end <= len(self.data) and zlib.crc32(memoryview(self.data)[12:end]) == checksum:
            if version != 1:
                raise ValueError(f"{path} has version {version} of the format, and this reader knows 1; update it")
            self.start, self.file_id = end, checksum
            self.header = json.loads(self.data[_PREFIX.size : self.start])
        elif path.suffix != ".evfab":
            raise ValueError(f"{path} is no run file")

    def find(self, at: int) -> tuple[int, _Record | None]:
        """The first record from `at` on that may come next."""
        while 0 <= (at := self.data.find(b"EV", at)) <= len(self.data) - _RECORD.size:
            raw = self.data[at : at + _RECORD.size]
            record = _Record._make(_RECORD.unpack(raw))
            is_whole = zlib.crc32(raw[:4] + raw[8:]) == record.checksum and record.length >= _RECORD.size
            if is_whole and self.file_id in (None, record.file_id) and record.number >= self.number:
                return at, record
            at += 1
        return len(self.data), None

    def blocks(self, report: Callable[[Damage], object]) -> Iterator[Block]:
        at, problem = self.start, None if self.header else "the file's header is cut short or damaged"
        while True:
            found, record = self.find(at + bool(problem))
            if problem or record is None or found > at or record.number > self.number:
                usual = "a block is damaged or missing" if record else "the file has no end"
                report(Damage(f"{self.path} at byte {at}: {problem or usual}"))
            if record is None:
                return
            at, problem, self.number, self.file_id = found, None, record.number, record.file_id
            if record.magic != b"EVBK":
                self.is_continued = record.magic == b"EVNX"
                if at + _RECORD.size < len(self.data):
                    report(Damage(f"{self.path} at byte {at + _RECORD.size}: bytes follow the file's end"))
                return
            try:
                block = _block(record, memoryview(self.data)[at + _RECORD.size : at + record.length])
            except (ValueError, struct.error) as error:
                problem = f"the block from id {record.first_id} {error}"
                continue
            at, self.number = at + record.length, record.number + 1
            yield block


def _raise(damage: Damage) -> NoReturn:
    raise damage


def header(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What one file says of itself: `run_number`, `builder`, `file_number`, `created`, `settings` and `notes`."""
    return _File(Path(path)).header or _raise(Damage(f"{path}: the file's header is cut short or damaged"))


def _builders_blocks(paths: dict[int, Path], report: Callable[[Damage], object]) -> Iterator[Block]:
    for number, path in sorted(paths.items()):
        if number > 0 and number - 1 not in paths:
            report(Damage(f"{path}: the builder's file before this one is missing"))
        file = _File(path)
        yield from file.blocks(report)
        if file.is_continued and number == max(paths):
            report(Damage(f"{path}: the builder's file after this one is missing"))


def blocks(path: str | os.PathLike[str], on_damage: Callable[[Damage], object] = _raise) -> Iterator[Block]:
    """The blocks of a run file, or of a folder of them, by run and id.

    Damage raises `Damage`. With an `on_damage` such as `print`, reading goes on at the next whole block.
    """
    if not Path(path).is_dir():
        return _File(Path(path)).blocks(on_damage)
    builders: dict[tuple[int, int], dict[int, Path]] = {}
    others = []
    for file in sorted(Path(path).glob("*.evfab")):
        found = _File(file).header
        own = builders.setdefault((found["run_number"], found["builder"]), {}) if found else {}
        if not found or own.setdefault(found["file_number"], file) != file:
            others.append(_File(file).blocks(on_damage))
    if not builders and not others:
        raise FileNotFoundError(f"{path} has no run files, whose names end in .evfab")
    streams = [_builders_blocks(paths, on_damage) for paths in builders.values()]
    return iter(heapq.merge(*streams, *others, key=lambda block: (block.run_number, block.ids.start)))


def events(path: str | os.PathLike[str], on_damage: Callable[[Damage], object] = _raise) -> Iterator[Event]:
    """The events of all `blocks`."""
    return (event for block in blocks(path, on_damage) for event in block.events())
