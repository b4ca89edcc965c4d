"""Trains a LoRA with TRL's AsyncGRPOTrainer on a CPU, with a Lorakeet server of its own for the rollouts.

The reward is the share of an answer's characters that are the letter e. Each step prints a line of JSON.
Example: PYTHONPATH=.venv/trainers python -m scripts.rl.grpo --steps 20
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import click

from scripts.server import Server

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("the sea", "a tree", "a city", "winter", "music", "a dog", "the moon", "bread")
GENERATIONS = 8
PROMPTS_PER_STEP = 2
TEMPERATURE = 0.9  # Any but 1 makes the trainer ask for the sampled distribution's log-probabilities.
RATIO = "sampling/importance_sampling_ratio/mean"  # of the trainer's probabilities to the server's


def letter_share(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = [completion[-1]["content"] for completion in completions]
    return [text.count("e") / max(1, len(text)) for text in texts]


def train(model: str, url: str, folder: Path, steps: int, learning_rate: float) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    from scripts.rl import cpu_stand_ins

    class PrintStep(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "train_runtime" not in logs:  # The closing summary repeats a step.
                # Rollouts are scored apart from the steps, so a step may have no new reward.
                line = {"step": state.global_step, "reward": logs.get("reward"), "ratio": logs[RATIO]}
                print(json.dumps(line), flush=True)

    cpu_stand_ins.install()
    prompts = [[{"role": "user", "content": f"Say something about {topic}."}] for topic in TOPICS]
    config = AsyncGRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        vllm_server_base_url=url,
        max_steps=steps,
        learning_rate=learning_rate,
        num_generations=GENERATIONS,
        per_device_train_batch_size=GENERATIONS * PROMPTS_PER_STEP,
        max_completion_length=12,
        temperature=TEMPERATURE,
        max_staleness=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = AsyncGRPOTrainer(
        model,
        reward_funcs=letter_share,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[PrintStep()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEMO_MODEL)
@click.option("--steps", type=click.IntRange(1), default=20)
@click.option("--learning-rate", type=float, default=1e-3)
def main(model: str, steps: int, learning_rate: float) -> None:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", "OMP_WAIT_POLICY": "PASSIVE"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["--adapter-dir", folder, "--state-dir", folder / "state", "--dtype", "float32", "--max-context", 512]
        with Server(model, *flags, "--http", "127.0.0.1:0", "--logprobs-mode", "processed_logprobs") as server:
            url = server.wait_for(r"OpenAI's API is at (\S+)/v1\.\n")[1]
            train(model, url, folder, steps, learning_rate)
        print(json.dumps({"stored_versions": len(list(folder.glob("state/weights/*")))}))


if __name__ == "__main__":
    main()
