import verifiers.v1 as vf


class Counter(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None
    total = 0

    @vf.tool
    def lookup(self, user: str | int) -> int:
        """Return how often this was called."""
        self.total += 1
        return self.total


if __name__ == "__main__":
    Counter.run()
