"""Distil SmolLM2-360M into the 135M through the real command, and measure the divergence with plain transformers."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import assert_identical, run

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
STEPS, HELD_OUT, TOKENS = 8, 32, 48


@torch.no_grad()
def divergence(student_path: str, questions: list[str]) -> str:
    """Measure the KL in both directions over the whole vocabulary, in nats per token of the student's samples."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(STUDENT, padding_side="left"), torch.zeros(2), 0
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (student_path, TEACHER)
    )
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    samples = student.generate(**prompts, max_new_tokens=TOKENS, do_sample=True, top_k=0)
    for tokens, real in zip(samples, prompts["attention_mask"], strict=True):
        answer = tokens[len(real) :].tolist()
        length = answer.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in answer else len(answer)
        inputs = tokens[len(real) - real.sum() : len(real) + length - 1][None]
        log_p, log_q = (model(inputs, logits_to_keep=length).logits.log_softmax(-1) for model in (student, teacher))
        total += torch.stack([(log_p.exp() * (log_p - log_q)).sum(), (log_q.exp() * (log_q - log_p)).sum()])
        count += length
    return "KL(student ‖ teacher) {:.3f}, KL(teacher ‖ student) {:.3f}".format(*total / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    rows = parser.parse_args().gsm8k.read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        (train := Path(scratch, "train.jsonl")).write_text("\n".join(rows[HELD_OUT:]))
        whole, resumed, log = (Path(scratch, name) for name in ("whole", "resumed", "log"))
        settings = [
            *("experiment=quickstart", f"data.train_files={train}", "data.val_max_samples=0", "trainer.runtime=local"),
            *("data.max_prompt_length=320", f"data.max_response_length={TOKENS}", "actor_rollout_ref.rollout.n=1"),
            *("distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={TEACHER}"),
            "distillation.distillation_loss.loss_mode=forward_kl_topk",
            "distillation.distillation_loss.use_task_rewards=false",
            "actor_rollout_ref.actor.optim.lr=5e-6",
            f"trainer.total_training_steps={STEPS}",
        ]
        print(run([*settings, f"trainer.default_local_dir={whole}", f"trainer.save_freq={STEPS - 2}"], log))
        origin = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole}/global_step_{STEPS - 2}"
        run([*settings, *origin, f"trainer.default_local_dir={resumed}"], log)
        assert_identical(whole, resumed)
        questions = [json.loads(row)["question"] for row in rows[:HELD_OUT]]
        before, after = (
            divergence(str(path), questions) for path in (STUDENT, whole / f"global_step_{STEPS}/actor/huggingface")
        )
    print(f"The resumed run is identical. On held-out prompts:\nBefore: {before}\nAfter: {after}")


if __name__ == "__main__":
    main()
