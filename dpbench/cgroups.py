"""The memory limits of this process's Linux control group and of its ancestors, in cgroup v1 and v2."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC_SELF = Path("/proc/self")


def list_available_bytes(proc_directory: Path = PROC_SELF) -> list[int]:
    """For each limit that applies: the limit less its cgroup's anonymous memory. The page cache can be reclaimed."""
    available = []
    for filesystem, directory in _list_memory_cgroups(proc_directory):
        with suppress(OSError, KeyError, ValueError):  # no memory controller at this level, or the limit "max"
            statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            if filesystem == "cgroup2":
                limit, used = (directory / "memory.max").read_text(), statistics["anon"]
            else:  # this limit includes the ancestors that a container cannot see
                limit, used = statistics["hierarchical_memory_limit"], statistics["total_rss"]
            available.append(max(0, int(limit) - int(used)))
    return available


def _list_memory_cgroups(proc_directory: Path) -> Iterator[tuple[str, Path]]:
    """The filesystem type and the directory of the process's cgroup, and of each ancestor that is mounted."""
    try:
        memberships = (proc_directory / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (proc_directory / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:  # not Linux
        return
    cgroup_paths = {}
    for membership in memberships:
        hierarchy_id, controllers, name = membership.split(":", 2)
        if hierarchy_id == "0":
            cgroup_paths["cgroup2"] = PurePosixPath(name)
        elif "memory" in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(name)
    for mount in mounts:
        mount_fields, filesystem_fields = (part.split(" ") for part in mount.split(" - ", 1))
        filesystem, options = filesystem_fields[0], filesystem_fields[-1].split(",")
        if filesystem not in cgroup_paths or (filesystem == "cgroup" and "memory" not in options):
            continue
        # A container may mount only a subtree, whose path in the hierarchy is `mount_root`.
        mount_root, mount_point = map(_unescape_path, mount_fields[3:5])
        path = cgroup_paths[filesystem]
        if path.is_relative_to(mount_root):
            relative_path = path.relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield filesystem, Path(mount_point, ancestor)


def _unescape_path(path: str) -> str:
    """mountinfo writes a space or a backslash as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
