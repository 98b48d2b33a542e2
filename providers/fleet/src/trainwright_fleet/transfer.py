"""The tar files in which weights travel to a machine and outputs travel back."""

import tarfile
from pathlib import Path

from trainwright import JobFolder


def pack_weights(folder: Path, archive: Path) -> int:
    """Write the files of `folder` to a tar file for a kit's `receive_weights` command, and return their number."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in files:
            tar.add(path, path.relative_to(folder).as_posix())
    return len(files)


def unpack_outputs(archive: Path, folder: JobFolder) -> None:
    """Unpack the tar file that a kit's `pack` command wrote. Only the job's outputs and progress are extracted."""
    wanted = (folder.outputs.name, folder.progress.name)
    with tarfile.open(archive) as tar:
        members = []
        for member in tar:
            parts = member.name.split("/")
            if member.isfile() and parts[0] in wanted and ".." not in parts:
                members.append(member)
        tar.extractall(folder.path, members, filter="data")
