"""Running users' tools, environments and episode functions in a process for each episode, so that it can be killed."""
