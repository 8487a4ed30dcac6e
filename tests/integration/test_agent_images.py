"""Images from tools, MCP servers and the endpoint, with a scripted policy and a tiny model's real processor."""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from dataclasses import replace

import openai
import pytest

from tests.agents import CODE, call
from tests.byte_tokenizer import byte_tokenizer
from tests.integration.test_conversations import Scripted
from tests.integration.test_mcp import stdio_config
from tests.integration.test_published_templates import FOLDER
from tests.plans import tiny_plan
from tests.vision_families import VISION_FAMILIES, noise_image, save_vision_family
from verl_ext.core.content import chat_block, data_url, in_blocks
from verl_ext.core.images import MARK, Image
from verl_ext.core.model_input import Item
from verl_ext.core.task import Task
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.choice import start_environment
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.endpoint import Endpoint
from verl_ext.environments.episode_function import _TurnSampler
from verl_ext.environments.preview import preview
from verl_ext.rewards.scorer import Scorer

TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<eos>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT_FROM_TOOLS = TEMPLATE.replace("m.content is string", "m.content is string or m.role == 'tool'")
PROMPT, ONE, TWO = noise_image(0), noise_image(1, (84, 56)), noise_image(2, (84, 56))
NAMES = {PROMPT.open().tobytes(): "[prompt]", ONE.open().tobytes(): "[one]", TWO.open().tobytes(): "[two]"}
TOOLS = f"rollout.multi_turn.function_tool_path={CODE}/pictures.py"
EPISODES = CODE / "picture_episodes.py"
IN_PROCESS = "reward.num_workers=0", "rollout.agent.in_process=true"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_family(tmp_path_factory.mktemp("vision_agent"), "qwen2_5_vl", TEMPLATE)


def plan_of(model, *settings, reads_images=True):
    limits = "data.max_response_length=900", "data.max_image_pixels=100000"
    reward = f"reward.custom_reward_function.path={EPISODES}"
    return replace(tiny_plan(model, *limits, reward, *settings), reads_images=reads_images)


def task_of(plan, tokenizer):
    images = {PROMPT.digest: PROMPT} if plan.reads_images else {}
    messages, tools = [{"role": "user", "content": f"See{PROMPT.mark * len(images)}?"}], plan.data.routing.tools
    text, prompt = ChatTemplate(plan.data, tokenizer).encode(messages, tools, images=images)
    task = Task(0, 0, prompt.tokens, text, "", "", {}, messages, tools, {"image": PROMPT}, uses_agent=True)
    return replace(task, images=images, image_spans=prompt.items)


def episodes_of(plan, *scripts):
    """Play an episode for each list of replies, in the environment that a rollout worker would start."""
    tokenizer = load_tokenizer(plan.model)
    policies = [Scripted(tokenizer, [f"{reply}<eos>" for reply in replies]) for replies in scripts]

    async def play():
        async with AsyncExitStack() as cleanup:
            environment = await start_environment(plan.rollout, tokenizer, Scorer(plan.reward), cleanup)
            for policy in policies:
                policy.setup_seed = 0
                await environment.play(task_of(plan, tokenizer), policy)

    asyncio.run(play())
    return [policy.episode for policy in policies], tokenizer


def text_of(episode, tokenizer):
    """The one segment's text, with a name for each image by its pixels. No image's token may be trained."""
    [segment] = episode.segments
    assert not any(any(segment.trained[span.start : span.stop]) for span in segment.input.items)
    text = "".join(
        NAMES.get(chunk.image.open().tobytes(), "[other]") if isinstance(chunk, Item) else tokenizer.decode(chunk)
        for chunk in segment.input.chunks()
    )
    return re.sub(r"<\|vision_(start|end)\|>", "", text)


def result_in(episode, tokenizer):
    return re.search("<eos>tool:(.*)<eos>assistant:", text_of(episode, tokenizer), re.DOTALL)[1]


def test_a_tool_returns_images_in_any_form_and_a_bad_one_is_a_failed_call(model):
    shown = {"pil": "[one]", "list": "a[one]b[two]", "rewarded": "[one]a", "blocks": "a[one]", "url": "[one]"}
    shown |= {"verl": "[one][two]a", "dict": '{"page": 1, "screen": [one]}'}
    refused = {"cut": "damaged", "large": "max_image_pixels", "narrow": "processor refuses", "remote": "not fetched"}
    scripts = [[call("show", form=form), "done"] for form in [*shown, *refused, "video"]]
    [*episodes, video], tokenizer = episodes_of(plan_of(model, TOOLS, "reward.num_workers=0"), *scripts)
    for episode, expected in zip(episodes, shown.values(), strict=False):
        assert result_in(episode, tokenizer) == expected
        assert episode.reward.extras["images"] == 1 + expected.count("[one]") + expected.count("[two]")
    for episode, cause in zip(episodes[len(shown) :], refused.values(), strict=True):
        assert cause in result_in(episode, tokenizer) and episode.activity.failures == {"tool_error": 1}
        assert episode.reward.extras["images"] == 1
    assert "returned video" in video.reward.error


def test_text_that_spells_an_image_stays_text_and_a_limit_cuts_only_text(model):
    spelled = f"{PROMPT.mark}{ONE.mark}<image><|image_pad|>"
    [episode], tokenizer = episodes_of(
        plan_of(model, TOOLS, *IN_PROCESS), [call("show", form="text", text=spelled), ""]
    )
    assert result_in(episode, tokenizer).replace("\u200b", "") == f"{spelled}[one]"
    limited = plan_of(model, TOOLS, *IN_PROCESS, "rollout.multi_turn.max_tool_response_length=2")
    scripts = [call("show", form="list"), ""], [call("show", form="text", text="abcd"), ""]
    whole, cut = (result_in(episode, tokenizer) for episode in episodes_of(limited, *scripts)[0])
    assert (whole, cut) == ("a[one]b[two]", "a...(truncated)...d[one]")


@pytest.mark.parametrize("limit", ["tokens", "images"])
def test_a_result_that_does_not_fit_is_dropped_with_its_images(model, limit):
    script = [call("show", form="list"), "done"]
    [whole], tokenizer = episodes_of(plan_of(model, TOOLS, *IN_PROCESS), script)
    [segment] = whole.segments
    inside_the_last = segment.input.items[-1].start + 1 - segment.trained.index(True)
    setting = f"data.max_response_length={inside_the_last}" if limit == "tokens" else "rollout.limit_images=2"
    [episode], _ = episodes_of(plan_of(model, TOOLS, *IN_PROCESS, setting), script)
    assert episode.end == "length" and text_of(episode, tokenizer).endswith("</tool_call><eos>")
    assert list(episode.segments[0].input.images) == [PROMPT.digest] and episode.reward.extras["images"] == 1


def test_a_user_message_brings_the_images_that_a_template_does_not_take_from_tools(model):
    plan = plan_of(model, TOOLS, *IN_PROCESS)
    template = TEXT_FROM_TOOLS.replace("IMAGE", VISION_FAMILIES["qwen2_5_vl"]["mark"])
    plan = replace(plan, config=plan.config.replace(**{"actor_rollout_ref.model.custom_chat_template": template}))
    [episode], tokenizer = episodes_of(plan, [call("show", form="pil") + call("show", form="list"), "done"])
    assert result_in(episode, tokenizer) == "See the image below.<eos>tool:ab<eos>user:[one][one][two]"


@pytest.mark.parametrize(
    ("name", "token"),
    [
        *((name, "<|image_pad|>") for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5_think")),
        *(("gemma4", "<|image|>"), ("smolvlm", "<image>"), ("mistral_medium_3_5", "[IMG]")),
    ],
)
def test_published_templates_show_a_tools_images_after_the_call(model, name, token):
    tokenizer = byte_tokenizer((FOLDER / f"{name}.jinja").read_text(), [token, "<|tool_response>"])
    template = ChatTemplate(plan_of(model, "model.custom_chat_template=any").data, tokenizer)
    template.processor.mark = token
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "0" * 9, "function": {"name": "show"}}]}
    result = {"role": "tool", "name": "show", "tool_call_id": "0" * 9, "content": f"seen {ONE.mark}{TWO.mark}"}
    stop_ids = (tokenizer.convert_tokens_to_ids("<|tool_response>"),)  # with which Gemma 4 ends a call
    text = template.following(turn, [result], stop_ids, images={ONE.digest: ONE, TWO.digest: TWO})
    assert MARK.findall(text) == [ONE.digest, TWO.digest] and "seen" in text and token not in text
    assert "'type'" not in text


def test_an_mcp_server_gives_images_and_image_resources(model, tmp_path, caplog):
    (tmp_path / "chart.png").write_bytes(ONE.data)
    server = f"rollout.agent.mcp_config={stdio_config(tmp_path)}", "rollout.agent.mcp_stateless=local"
    scripts = [[call("lookup", user=user), ""] for user in ("chart", "photo")]
    [chart, broken], tokenizer = episodes_of(plan_of(model, *server, "reward.num_workers=0"), *scripts)
    assert result_in(chart, tokenizer) == "first[one][one][audio that cannot be shown]"
    assert ONE.digest in chart.segments[0].input.images and "is no PNG" in result_in(broken, tokenizer)
    unread, _ = episodes_of(plan_of(model, *server, "reward.num_workers=0", reads_images=False), *[scripts[0]] * 2)
    assert result_in(unread[1], tokenizer).startswith("first\n[image that cannot be shown]\n")
    assert caplog.text.count("returned an image, which the model does not see") == 1


def test_a_run_that_reads_no_images_says_why(model, agent_model):
    for path, cause in ((model, "model.reads_images is false"), (agent_model, "has no vision tower")):
        plan = plan_of(path, TOOLS, *IN_PROCESS, reads_images=False)
        [episode], _ = episodes_of(plan, [call("count", by=1)])
        assert "The tool 'count' returned an image, but" in episode.reward.error and cause in episode.reward.error
        with pytest.raises(openai.BadRequestError, match=cause):
            talk(plan, lambda client, _: client.responses.create(model="any", input=[user(input_image(ONE))]))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("environment=%s:Mirror", "<bos>user:See[prompt]?Mirrored:[other]<eos>assistant:a<eos>"),
        ("function=%s:play", "<bos>user:See[prompt]?<eos>assistant:a<eos>user:Flipped:[other]<eos>assistant:b<eos>"),
        ("function=%s:answer", "<bos>user:See[prompt]?<eos>assistant:a<eos>user:See[prompt]?<eos>assistant:b<eos>"),
    ],
)
def test_users_code_gets_the_tasks_images_and_adds_its_own_to_the_same_segment(model, setting, expected):
    plan = plan_of(model, f"rollout.agent.{setting % EPISODES}", *IN_PROCESS)
    [episode], tokenizer = episodes_of(plan, ["a", "b"])
    assert text_of(episode, tokenizer) == expected and episode.reward.extras["images"] == 2
    assert (episode.turns[0].observed == task_of(plan, tokenizer).model_input) == setting.startswith("function")


def test_the_dry_run_shows_an_image_by_its_number_of_tokens(model):
    plan = plan_of(model, TOOLS)
    tokenizer = load_tokenizer(plan.model)
    text, request, _ = asyncio.run(preview(plan.agent, tokenizer, task_of(plan, tokenizer)))
    assert "<image: 12 tokens>" in text and "image_pad" not in text and request.images_in_order == [PROMPT]


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image)}


def talk(plan, agent, replies=()):
    """Have `agent(client, messages)` talk to the endpoint. Return the episode, its tokenizer and what it returned."""
    tokenizer = load_tokenizer(plan.model)
    task, policy = task_of(plan, tokenizer), Scripted(tokenizer, [f"{reply}<eos>" for reply in replies])
    conversation = Conversation(ChatRenderer(plan.agent, tokenizer), task, policy)

    async def serve():
        await (endpoint := Endpoint()).start()
        try:
            serving = endpoint.serving(_TurnSampler(conversation, session=None).for_endpoint)
            with serving as key, openai.OpenAI(base_url=endpoint.url, api_key=key, max_retries=0) as client:
                return await asyncio.to_thread(agent, client, in_blocks(task.messages, task.images, chat_block))
        finally:
            await endpoint.close()

    returned = asyncio.run(serve())
    conversation.conclude(0, 0)
    return policy.episode, tokenizer, returned


def test_the_responses_api_takes_images_in_messages_and_in_the_outputs_of_calls(model):
    def agent(client, messages):
        tools = [{"type": "function", "name": "show"}]
        texts = [{"type": "input_text", "text": text} for text in ("a", ONE.mark)]
        first = client.responses.create(model="any", input=[*messages, user(*texts, input_image(ONE))], tools=tools)
        output = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": [input_image(TWO)]}
        client.responses.create(model="any", input=[output], previous_response_id=first.id, tools=tools)

    episode, tokenizer, _ = talk(plan_of(model, TOOLS), agent, [call("show"), "b"])
    assert text_of(episode, tokenizer).replace("\u200b", "") == (
        f"<bos>user:See[prompt]?<eos>user:a\n{ONE.mark}[one]<eos>assistant:{call('show')}<eos>tool:[two]<eos>"
        "assistant:b<eos>"
    )


def test_what_the_model_cannot_read_gets_400_and_the_episode_goes_on(model):
    def image_url(url):
        return {"type": "image_url", "image_url": {"url": url}}

    refused = {
        "data:image/png;base64": image_url("http://127.0.0.1:0/a.png"),
        "not a path": image_url("picture.png"),
        "damaged": chat_block(Image.of(ONE.data[:-40])),
        "cannot be decoded": image_url("data:image/png;base64,a"),
        "max_image_pixels": chat_block(noise_image(0, (600, 600))),
        "processor refuses": chat_block(noise_image(0, (2000, 1))),
        "'input_audio'": {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
        "'video_url'": {"type": "video_url", "video_url": {"url": "data:,"}},
    }

    def agent(client, messages):
        for cause, block in refused.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                client.chat.completions.create(model="any", messages=[user(block)])
        with pytest.raises(openai.BadRequestError, match="limit_images") as too_many:
            client.chat.completions.create(model="any", messages=[*messages, user(chat_block(ONE))])
        assert too_many.value.code == "context_length_exceeded"
        choices = client.chat.completions.create(model="any", messages=messages, n=3).choices
        return [choice.message.content for choice in choices]

    episode, _, contents = talk(plan_of(model, TOOLS, "rollout.limit_images=1"), agent, "abc")
    assert contents == ["a", "b", "c"] and episode.end == "stop"
    assert "image_pad" not in json.dumps(episode.dump_fields)
