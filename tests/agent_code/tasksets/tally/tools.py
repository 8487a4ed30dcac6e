import verifiers.v1 as vf


class Counter(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None
    total = 0

    @vf.tool
    def count(self, by: int) -> int:
        """Add to the total."""
        self.total += by
        return self.total


if __name__ == "__main__":
    Counter.run()
