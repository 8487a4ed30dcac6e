"""Where an agent's tools come from: `ToolProvider`, and the clients of the servers that offer tools.

The provider of the user's own functions and classes needs a process for each episode, and so is in
`environments/hosting/provider.py`.
"""
