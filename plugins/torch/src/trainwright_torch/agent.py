"""A local Hugging Face model as the agent."""

from collections.abc import Sequence

from trainwright import (
    DIALECTS,
    CallFormat,
    ConfigError,
    Engine,
    Message,
    Policy,
    Profile,
    Tool,
    ToolCall,
    Turn,
    charge,
    grid_points,
    installed_call_formats,
)
from trainwright_models import checked
from trainwright_torch.config import OuterConfig
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler


async def load_agent(engine: Engine, config: OuterConfig) -> Learner:
    """Load the agent's base model, without an adapter and without blocking the event loop."""
    model = await in_model_thread(checked, await engine.model(config.model), installed_call_formats(engine.registry))
    return await in_model_thread(Learner, model, config)


def allowed_replies(engine: Engine, learner: Learner, config: OuterConfig) -> list[str]:
    """Return the call for each point of the grid if the agent must keep to the grid, and otherwise an empty list.

    Raises ConfigError for a model that calls tools in its own format, since only the compact dialect can be restricted.
    """
    if not config.keep_to_grid:
        return []
    if learner.source.dialect != "compact":
        raise ConfigError(f"{config.model} has its own format for tool calls, so set outer.keep_to_grid = false")
    calls = [ToolCall("submit_job", point.model_dump()) for point in grid_points(engine.settings.grid)]
    return [DIALECTS["compact"].write(call, ()) for call in calls]


class AgentPolicy(SampledPolicy):
    """The agent's policy for one episode. It reports each turn's tokens to the ledger, at no cost in dollars.

    If `replies` is not empty, every reply is one of them.
    """

    def __init__(
        self, sampler: Sampler, config: OuterConfig, seed: int, replies: Sequence[str] = (), *, greedy: bool = False
    ) -> None:
        super().__init__(
            sampler,
            temperature=0 if greedy else config.temperature,
            max_tokens=config.max_tokens,
            context_tokens=config.context_tokens,
            seed=seed,
            choices=replies,
        )
        self.profile = config.profile(sampler.learner.source)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        turn = await super().act(messages, tools)
        charge(len(turn.prompt_ids), len(turn.sampled_ids), 0.0)
        return turn


class DemonstrationPolicy:
    """Plays a scripted teacher's turns, and records each turn as if the learner's model had sampled it.

    After the episode, `transcript.turns` is supervised training data in the model's own tokens and tool-call format.
    """

    def __init__(self, teacher: Policy, learner: Learner, profile: Profile, call_format: CallFormat) -> None:
        self._teacher = teacher
        self._call_format = call_format
        self.profile = profile
        self.transcript = learner.new_transcript()

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        turn = await self._teacher.act(messages, tools)
        if self.profile.dialect == "native" and turn.calls:
            calls_as_text = self._call_format.write(turn.calls)
        else:
            calls_as_text = "\n".join(DIALECTS["compact"].write(call, tools) for call in turn.calls)
        reply = [*self.transcript.encode(calls_as_text or turn.text), self.transcript.end]
        prompt = self.transcript.prompt(messages, tools)
        return self.transcript.record(prompt, reply, (), full=False)
