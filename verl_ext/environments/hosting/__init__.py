"""Running users' tools, environments and episode functions where they can be killed: a process for each episode."""
