"""TRL's GRPOTrainer as an inner trainer, so that against_trl.py gives it the very job, tasks, clock and evaluator.

Its own tool loop needs a model with native tool calls, so the turns go through its `rollout_func`, and each is sampled
by its own batched `generate`. Gradient checkpointing, which would only slow it, is off.
"""

import os

import trainwright as tw

MICRO_BATCH = 8


class Ask:
    """What a waiting rollout hands to `play_together`."""

    def __init__(self, prompt):
        self.prompt = prompt

    def __await__(self):
        return (yield self)


class Policy:
    def __init__(self, tokenizer):
        self.transcript = tw.Transcript(tokenizer)

    async def act(self, messages, tools):
        prompt = self.transcript.prompt(messages, tools)
        return self.transcript.record(prompt, await Ask(prompt), (), full=False)


def play_together(rollouts, generate):
    """Advance all the rollouts a turn at a time, with one batch for each turn."""
    played, replies = {}, dict.fromkeys(range(len(rollouts)))
    while replies:
        asking = {}
        for index, reply in replies.items():
            try:
                asking[index] = list(rollouts[index].send(reply).prompt)
            except StopIteration as ended:
                played[index] = ended.value
        replies = dict(zip(asking, generate(list(asking.values())), strict=True)) if asking else {}
    return [played[index] for index in range(len(rollouts))]


class TrlTrainer(tw.InnerTrainer):
    name = "trl"
    stays_warm = True

    def prepare(self, model):
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        import torch
        import transformers
        from trl import GRPOTrainer  # noqa: F401

        folder = tw.download_model(model)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    async def train(self, training, adapter):
        import datasets
        import peft
        from trl import GRPOConfig, GRPOTrainer

        job, options = training.settings, training.recipe.options
        groups = job.batch_size // job.group_size

        def roll_out(prompts, trainer):
            step = trainer.state.global_step
            tasks = [task for task in training.tasks(step) for _ in range(job.group_size)]
            assert len(tasks) == len(prompts)
            played = play_together(
                [training.play(task, Policy(self.tokenizer)) for task in tasks],
                lambda batch: trainer._generate_single_turn(batch, None, {}, 1)[0],
            )
            columns = {"prompt_ids": [], "completion_ids": [], "env_mask": []}
            for turns in (one.rollout.turns for one in played):
                start, tokens = len(turns[0].prompt_ids), turns[-1].prompt_ids + turns[-1].sampled_ids
                own = {len(turn.prompt_ids) + place for turn in turns for place in range(len(turn.sampled_ids))}
                columns["prompt_ids"].append(list(tokens[:start]))
                columns["completion_ids"].append(list(tokens[start:]))
                columns["env_mask"].append([int(place in own) for place in range(start, len(tokens))])
            training.report(step, played, sum(map(len, columns["prompt_ids"] + columns["completion_ids"])))
            return {**columns, "logprobs": None, "scored": [one.reward for one in played]}

        def rubric(scored, **_):
            return scored

        arguments = GRPOConfig(
            output_dir=str(training.scratch),
            max_steps=job.steps,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=job.batch_size // MICRO_BATCH,
            num_generations=job.group_size,
            max_completion_length=job.max_tokens,
            temperature=job.temperature,
            learning_rate=job.learning_rate,
            lr_scheduler_type="constant",
            weight_decay=options["trainer.optim.weight_decay"],
            max_grad_norm=options["trainer.optim.max_norm"],
            scale_rewards="none",
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            seed=training.seed % 2**31,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        lora = peft.LoraConfig(
            r=options["trainer.model.lora.rank"],
            lora_alpha=options["trainer.model.lora.alpha"],
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        trainer = GRPOTrainer(
            self.network,
            rubric,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"prompt": ["the job makes its own"] * groups * job.steps}),
            processing_class=self.tokenizer,
            peft_config=lora,
            rollout_func=roll_out,
        )
        trainer.train()
        trainer.model.save_pretrained(adapter)


@tw.hookimpl
def register_inner_trainers(register):
    register(TrlTrainer)
