"""Showing a tool's images under a chat template that takes only text from tools."""

from itertools import groupby

from verl_ext.core.content import images_of, without_marks
from verl_ext.core.images import Images
from verl_ext.data.content_blocks import Message

_NO_TEXT = "See the image below."
"""The text of a result that had nothing else, which would look like a call that gave nothing."""


def with_tool_images_moved(messages: list[Message], images: Images) -> list[Message]:
    """Move the images of each round of tool results into a user's message that follows the round."""
    moved: list[Message] = []
    for is_tool, group in groupby(messages, lambda message: message["role"] == "tool"):
        results = list(group)
        if not (is_tool and (shown := images_of(results, images))):
            moved += results
            continue
        for result in results:
            has_images = images_of([result], images)
            text = without_marks(result["content"], images, "")
            moved.append(result | {"content": text if text.strip() else _NO_TEXT} if has_images else result)
        moved.append({"role": "user", "content": "".join(image.mark for image in shown)})
    return moved
