import zlib


def compute_score(solution_str, extra_info, messages, response_ids):
    """It varies within a group, and follows all that was said."""
    text = repr([(message["role"], message["content"]) for message in messages])
    seen = {name: extra_info.get(name) for name in ("tool_rewards", "num_turns", "notes", "environment")}
    roles = [message["role"] for message in messages]
    return {"score": zlib.crc32(text.encode()) % 100 / 100, "seen": seen, "roles": roles, "tokens": len(response_ids)}
