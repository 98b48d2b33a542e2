"""The tools of the lockers taskset. verifiers runs this module as a server."""

import verifiers.v1 as vf


class Visits(vf.State):
    opened: list[str] = []


class LockerTools(vf.Toolset[vf.SharedToolsetConfig, Visits]):
    TOOL_PREFIX = "locker"

    @vf.tool
    def open(self, label: str, times: int = 1) -> str:
        """Show what a locker holds."""
        self.state.opened += [label] * times
        while label == "stuck":
            pass
        if not label.startswith("L"):
            raise ValueError("there is no such locker")
        return label[::-1]


if __name__ == "__main__":
    LockerTools.run()
