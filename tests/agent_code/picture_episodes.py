"""An environment, episode functions and rewards that look at images."""

import zlib

import openai
import PIL.ImageOps


class Mirror:
    def reset(self, image):
        return ["Mirrored:", PIL.ImageOps.mirror(image)]

    def wait(self) -> str:
        """Do nothing."""
        return ""


async def play(task, chat):
    await chat.generate(max_tokens=3)
    chat.add("user", ["Flipped:", PIL.ImageOps.flip(task.row["image"])])
    await chat.generate(max_tokens=3)


def answer(messages):
    client = openai.OpenAI()
    first = client.chat.completions.create(model="any", messages=messages, max_tokens=3).choices[0].message
    again = [*messages, {"role": "assistant", "content": first.content}, messages[-1]]
    client.chat.completions.create(model="any", messages=again, max_tokens=3)


def compute_score(solution_str, response_ids, images):
    """It varies within a group, and follows every pixel."""
    checksum = zlib.crc32(repr(response_ids).encode() + b"".join(image.tobytes() for image in images))
    return {"score": checksum % 100 / 100, "images": len(images)}
