"""A client of OpenEnv servers, which speaks their WebSocket protocol and needs none of their packages."""
