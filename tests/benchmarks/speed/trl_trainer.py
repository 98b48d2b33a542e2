"""TRL's GRPOTrainer and SFTTrainer as an inner trainer, so that they get the same job, items, clock and evaluator.

TRL's own tool loop needs a model with native tool calls. The turns therefore go through its `rollout_func`, and TRL's
batched `generate` samples each turn. Gradient checkpointing is off, because it would only slow TRL down.
"""

import math
import os

import trainwright as tw


class PendingReply:
    """Awaiting this object pauses a rollout until `play_in_lockstep` sends it the tokens of the reply."""

    def __init__(self, prompt):
        self.prompt = prompt

    def __await__(self):
        return (yield self)


class LockstepPolicy:
    """A policy whose replies are sampled by `play_in_lockstep`."""

    def __init__(self, tokenizer):
        self.transcript = tw.Transcript(tokenizer)

    async def act(self, messages, tools):
        prompt = self.transcript.prompt(messages, tools)
        reply = await PendingReply(prompt)
        return self.transcript.record(prompt, reply, (), full=False)


def play_in_lockstep(rollouts, generate):
    """Run the rollout coroutines to their end, and return their results in order.

    TRL calls this code synchronously, so the coroutines are driven without an event loop. Each round collects the next
    prompt of every unfinished rollout, and passes them to `generate` as one batch.
    """
    results = {}
    replies = dict.fromkeys(range(len(rollouts)))  # Sending None starts a coroutine.
    while True:
        prompts = {}
        for index, reply in replies.items():
            try:
                pending = rollouts[index].send(reply)
            except StopIteration as finished:
                results[index] = finished.value
            else:
                prompts[index] = list(pending.prompt)
        if not prompts:
            return [results[index] for index in range(len(rollouts))]
        replies = dict(zip(prompts, generate(list(prompts.values())), strict=True))


def to_trl_columns(scored_rollouts):
    """Convert rollouts to TRL's format: the first prompt, all later tokens, and a mask that is 1 on sampled tokens."""
    columns = {"prompt_ids": [], "completion_ids": [], "env_mask": []}
    for scored in scored_rollouts:
        turns = scored.rollout.turns
        tokens = turns[-1].prompt_ids + turns[-1].sampled_ids
        prompt_length = len(turns[0].prompt_ids)
        sampled_positions = set()
        for turn in turns:
            sampled_positions.update(range(len(turn.prompt_ids), len(turn.prompt_ids) + len(turn.sampled_ids)))
        mask = [int(position in sampled_positions) for position in range(prompt_length, len(tokens))]
        columns["prompt_ids"].append(list(tokens[:prompt_length]))
        columns["completion_ids"].append(list(tokens[prompt_length:]))
        columns["env_mask"].append(mask)
    return columns


def precomputed_rewards(job_rewards, **_):
    """Serve as TRL's reward function. The job's own rubric has already scored the rollouts."""
    return job_rewards


class TrlTrainer(tw.InnerTrainer):
    name = "trl"
    stays_warm = True
    methods = {"sft": tw.SftStage, "grpo": tw.GrpoStage}

    class Config(tw.Table):
        dtype: str = "float32"
        """The type of the base weights and of the adapter. TRL is fastest if nothing has to be converted."""
        micro_batch: int = 8
        """The rollouts in one training pass of GRPO."""
        continuous_batching: dict | None = None
        """With these settings, GRPO samples through transformers' continuous batching."""
        packed_length: int = 256
        """The tokens in one packed row of SFT."""

    def job_options(self, limits):
        from trainwright_torch import TorchTrainer

        return TorchTrainer().job_options(limits)

    def prepare(self, model):
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        from peer_evaluators import load_for_peer

        # Importing TRL here keeps its slow import out of the measured training time.
        from trl import GRPOTrainer, SFTTrainer  # noqa: F401

        self.network, self.tokenizer = load_for_peer(model, self.config.dtype)

    async def train(self, training, adapter):
        import peft

        options = training.recipe.options
        lora = peft.LoraConfig(
            r=options["trainer.model.lora.rank"],
            lora_alpha=options["trainer.model.lora.alpha"],
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        self.network = peft.get_peft_model(self.network, lora, autocast_adapter_dtype=False)
        shared_arguments = {
            "output_dir": str(training.scratch),
            "learning_rate": training.settings.learning_rate,
            "weight_decay": options["trainer.optim.weight_decay"],
            "max_grad_norm": options["trainer.optim.max_norm"],
            "gradient_checkpointing": False,
            "bf16": False,  # This flag means autocast, which only adds conversions to a model that is in bfloat16.
            "use_cpu": self.network.device.type == "cpu",
            "seed": training.seed % 2**31,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        if isinstance(training.stage, tw.SftStage):
            await self.train_sft(training, shared_arguments)
        else:
            self.train_grpo(training, shared_arguments)
        self.network.save_pretrained(adapter)

    async def train_sft(self, training, shared_arguments):
        import datasets
        from trl import SFTConfig, SFTTrainer

        settings, rows = training.settings, []
        for step in range(settings.steps):
            for demonstration in await training.demonstrations(step):
                (turn,) = tw.Transcript(self.tokenizer).replay(demonstration)
                mask = [0] * len(turn.prompt_ids) + [1] * len(turn.sampled_ids)
                rows.append({"input_ids": [*turn.prompt_ids, *turn.sampled_ids], "completion_mask": mask})
        token_count = sum(len(row["input_ids"]) for row in rows)
        arguments = SFTConfig(
            **shared_arguments,
            num_train_epochs=1,
            packing=True,
            max_length=self.config.packed_length,
            # This many packed rows hold about as many demonstrations as one step of the job.
            per_device_train_batch_size=max(1, round(token_count / settings.steps / self.config.packed_length)),
            completion_only_loss=True,
            warmup_steps=int(0.03 * settings.steps),
        )
        dataset = datasets.Dataset.from_list(rows)
        result = SFTTrainer(self.network, arguments, train_dataset=dataset, processing_class=self.tokenizer).train()
        for step in range(settings.steps):
            training.record(step, math.exp(-result.training_loss), {}, token_count // settings.steps, 0)

    def train_grpo(self, training, shared_arguments):
        import datasets
        from trl import GRPOConfig, GRPOTrainer

        settings = training.settings

        def play_step(prompts, trainer):
            def generate(prompt_ids):
                # TRL has no public method that samples a single turn.
                return trainer._generate_single_turn(prompt_ids, None, {}, 1)[0]

            step = trainer.state.global_step
            items = [item for item in training.tasks(step) for _ in range(settings.group_size)]
            assert len(items) == len(prompts)
            rollouts = [training.play(item, LockstepPolicy(self.tokenizer)) for item in items]
            scored_rollouts = play_in_lockstep(rollouts, generate)
            columns = to_trl_columns(scored_rollouts)
            token_count = sum(len(ids) for ids in columns["prompt_ids"] + columns["completion_ids"])
            training.report(step, scored_rollouts, token_count)
            # TRL passes any extra column to the reward function, as a keyword argument.
            return {**columns, "logprobs": None, "job_rewards": [scored.reward for scored in scored_rollouts]}

        arguments = GRPOConfig(
            **shared_arguments,
            max_steps=settings.steps,
            per_device_train_batch_size=self.config.micro_batch,
            gradient_accumulation_steps=settings.batch_size // self.config.micro_batch,
            num_generations=settings.group_size,
            max_completion_length=settings.max_tokens,
            temperature=settings.temperature,
            lr_scheduler_type="constant",
            scale_rewards="none",
            use_transformers_continuous_batching=self.config.continuous_batching is not None,
            transformers_continuous_batching_config=self.config.continuous_batching,
        )
        # TRL needs a data set with one row per group, but `play_step` takes the real items from the job.
        placeholder_prompts = ["placeholder"] * (settings.batch_size // settings.group_size * settings.steps)
        GRPOTrainer(
            self.network,
            precomputed_rewards,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"prompt": placeholder_prompts}),
            processing_class=self.tokenizer,
            rollout_func=play_step,
        ).train()


@tw.hookimpl
def register_inner_trainers(register):
    register(TrlTrainer)
