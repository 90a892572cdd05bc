"""The first process's files, for machines that do not share its disk."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from headway.checkpoint.files import explaining_failure
from headway.team import Team

_CHUNK = 1 << 24


@contextmanager
def mirrored(team: Team, folder: Path, marker: str, others: str) -> Iterator[Path]:
    """The folder itself where its `marker` file is the first process's, and otherwise a temporary
    one with that file and those that match `others`.
    """

    def marked() -> bytes | None:
        return (folder / marker).read_bytes() if (folder / marker).is_file() else None

    def listed() -> dict[Path, int]:
        found = (path for pattern in (marker, others) for path in folder.glob(pattern))
        return {path.relative_to(folder): path.stat().st_size for path in found if path.is_file()}

    def read(name: Path, start: int) -> bytes:
        with (folder / name).open("rb") as file:
            file.seek(start)
            return file.read(_CHUNK)

    lacking = team.by_first(marked) != marked()
    if not team.numbers(lacking).any():
        yield folder
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        copy = Path(temporary, folder.name)
        for name, size in team.by_first(listed).items():
            for start in range(0, size + 1, _CHUNK):
                chunk = team.by_first(partial(read, name, start))
                if lacking:
                    with explaining_failure(copy):
                        (copy / name).parent.mkdir(parents=True, exist_ok=True)
                        with (copy / name).open("ab") as file:
                            file.write(chunk)
        yield copy if lacking else folder
