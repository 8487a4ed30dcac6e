"""Separates a model's reply from its thinking, in the tag styles of the common model families."""

import re

# "think", "reasoning", "seed:think"
_NAME = r"(?:\w+[:_])?(?:think|thinking|thoughts?|reason|reasoning|scratchpad)"
_OPEN = (
    rf"<{_NAME}>|\[think\]|◁think▷|<\|(?:begin_of_thought|start_thinking)\|>"
    r"|<\|channel\|>(?:analysis|commentary)|<\|channel>thought"
)
_CLOSE = (
    rf"</{_NAME}>|\[/think\]|◁/think▷|<\|(?:end_of_thought|end_thinking)\|>"
    r"|<\|channel\|>final|assistantfinal|<channel\|>"
)
THINKING_TAG = re.compile(rf"(?i:(?P<open>{_OPEN})|{_CLOSE})")
ANSWER_TAG = re.compile(r"(?i:(?P<start><(?:final_)?answer>|<\|begin_of_box\|>)|</(?:final_)?answer>|<\|end_of_box\|>)")
TAG = re.compile(f"{THINKING_TAG.pattern}|{ANSWER_TAG.pattern}")
SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")
"""Text that has the shape of a special token. Ordinary text such as `[0,1]` may have it too."""
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>")
"""A chat template's token, such as `<|end|>`."""
_CLOSING_TAGS = {
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
"""The closing tags that are more than the opening tag with a slash."""


def closing_tag(tag: str) -> str:
    """Return the tag that closes a thinking tag, which is the tag itself if it is a closing one.

    >>> closing_tag("[THINK]"), closing_tag("</think>")
    ('[/THINK]', '</think>')
    """
    if not re.fullmatch(_OPEN, tag, re.IGNORECASE):
        return tag
    return _CLOSING_TAGS.get(tag, f"{tag[0]}/{tag[1:]}")


def with_tags(response: str, raw_response: str | None, prompt: str) -> str:
    """Return the response with its thinking and answer tags restored.

    Decoding drops tags that are special tokens, so those are taken from `raw_response`. If the prompt opened a thinking
    block, the opening tag is added.
    """
    if raw_response and len(TAG.findall(raw_response)) > len(TAG.findall(response)):
        # Keep the tags and drop other special tokens. Whatever survived decoding was ordinary text.
        ordinary = set(SPECIAL_TOKEN.findall(response))
        response = re.sub(
            f"(?P<tag>{TAG.pattern})|{SPECIAL_TOKEN.pattern}",
            lambda found: found[0] if found["tag"] or found[0] in ordinary else "",
            raw_response,
        )
    return f"<think>{response}" if opens_thinking(prompt) else response


def without_thinking(response: str) -> str:
    """Remove thinking blocks, everything before a lone closing tag, and everything after an unclosed tag."""
    kept: list[str] = []
    position, thinking = 0, False
    for tag in THINKING_TAG.finditer(response):
        if not thinking:
            kept.append(response[position : tag.start()])
            if not tag["open"]:
                kept.clear()
        position, thinking = tag.end(), bool(tag["open"])
    if not thinking:
        kept.append(response[position:])
    reply = "\n".join(kept)
    return CONTROL_TOKEN.sub(lambda token: token[0] if ANSWER_TAG.match(token[0]) else "\n", reply)


def opens_thinking(prompt: str) -> bool:
    """Return whether the prompt ends inside a thinking block that its template opened.

    A tag that an instruction only mentions does not count. Such a tag is within a sentence, or in a turn that has
    ended.
    """
    tags = list(THINKING_TAG.finditer(prompt))
    if not tags or not tags[-1]["open"]:
        return False
    before = prompt[: tags[-1].start()]
    after = prompt[tags[-1].end() :].removeprefix("<|message|>")
    # A template may write the first words of the thinking too, as in "<think>Okay,".
    is_prefill = (
        before.endswith(("\n", ">", "Assistant: ")) and not SPECIAL_TOKEN.search(after) and "\n" not in after.strip()
    )
    return is_prefill or not after.strip()
